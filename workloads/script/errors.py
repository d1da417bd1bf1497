"""This module finds the cause of a program's failure in its output."""

import re

from workloads.runtime.failures import OUT_OF_MEMORY
from workloads.runtime.processes import signal_name

_ERROR = re.compile(r"\b\w*(Error|Exception)\b|: error: ")
# What torchrun and accelerate raise after one of their ranks has said what went wrong.
_RELAYED = re.compile(r"\b(ChildFailedError|CalledProcessError)\b")
# Where torchrun's account of a failed rank begins.
_LAUNCHERS_REPORT = re.compile(r"elastic/multiprocessing/api\.py:\d+\] (Sending process|failed)")
# How a program complains when it shows no traceback, as Hydra and most commands do.
_COMPLAINT = re.compile(
    r"\b(could not|cannot|can't|error|fatal|not found|no such|invalid|unknown|must|mismatched|no viable)\b",
    re.I,
)
_HINTS = {
    "relative import with no known parent": "start it with workload.module=PACKAGE.NAME",
    "client socket has timed out": (
        "if the program sets the rendezvous address itself, add +env.TORCHELASTIC_USE_AGENT_STORE=False"
    ),
    "SLURM_PROCID": "with workload.per_rank=false there is no SLURM_PROCID, so read NODE_RANK and NNODES",
}


class ScriptError(Exception):
    """A ScriptError says why a run of the user's program gave no result."""


def failure(code: int, output: str) -> Exception:
    """Return the error to raise for a program that ended with this exit code and this output."""
    if code < 0:
        return ScriptError(f"the script was killed by {signal_name(-code)}")
    cause = _cause([line for line in output.splitlines() if line.strip() and "HYDRA_FULL_ERROR" not in line])
    hints = [hint for symptom, hint in _HINTS.items() if symptom in cause]
    kind = MemoryError if OUT_OF_MEMORY.search(cause) else ScriptError
    if hints:
        cause = "; ".join([cause[:200], *hints])
    return kind(f"the script exited with code {code}: {cause}")


def _cause(lines: list[str]) -> str:
    """Return the line that best explains a failure. It may not be the last, as libraries print at exit."""
    is_relayed = any(map(_RELAYED.search, lines[-50:]))
    lines = lines[-300 if is_relayed else -50 :]
    errors = [line for line in lines if _ERROR.search(line)]
    if direct := [line for line in errors if not _RELAYED.search(line)]:
        return direct[-1]
    report = next((index for index, line in enumerate(lines) if _LAUNCHERS_REPORT.search(line)), len(lines))
    lines = lines[:report][-50:]
    for index in reversed(range(len(lines))):
        if _COMPLAINT.search(lines[index]) and not lines[index][0].isspace():
            return " ".join(lines[index : index + 3])  # the next lines often give the fix
    return (lines or errors or ["it printed nothing"])[-1]
