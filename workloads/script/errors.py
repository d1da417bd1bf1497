"""Why a program's run gave no result."""

import re

from workloads.runtime.failures import OUT_OF_MEMORY
from workloads.runtime.processes import signal_name

_ERROR = re.compile(r"\b\w*(Error|Exception)\b|: error: ")
# What torchrun and accelerate raise after one of their ranks has said what went wrong.
_RELAYED = re.compile(r"\b(ChildFailedError|CalledProcessError)\b")


class ScriptError(Exception):
    pass


def failure(code: int, output: str) -> Exception:
    """The error for an exit code. Libraries still print as a process ends, so it may not be the last line."""
    if code < 0:
        return ScriptError(f"the script was killed by {signal_name(-code)}")
    lines = [line for line in output.splitlines() if line.strip()]
    relayed = any(map(_RELAYED.search, lines[-50:]))
    errors = [line for line in lines[-300 if relayed else -50 :] if _ERROR.search(line)]
    own = [line for line in errors if not _RELAYED.search(line)]
    said = (own or errors or lines or ["it printed nothing"])[-1]
    if "relative import with no known parent" in said:
        said += "; start it with workload.module=PACKAGE.NAME"
    kind = MemoryError if OUT_OF_MEMORY.search(said) else ScriptError
    return kind(f"the script exited with code {code}: {said}")
