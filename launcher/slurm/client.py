"""This module runs Slurm's commands, in an environment that is cleared of an enclosing job's variables."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from results.errors import SchedulerError
from results.store.records import one_line

# These variables come from an enclosing job, MPI or torchrun, or would override our options.
_INHERITED = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SALLOC|SQUEUE|SCANCEL|SACCT|SUBMITIT|PMI|PMIX|TORCHELASTIC)_.*"
    r"|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
# These variables say how to reach Slurm, so they are kept. submitit's `clean_env` would drop them.
_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_TIMEOUT_S = 120
_TICK_S = 0.5
# This command kills its process group when its input closes, which it does however this process ends.
_GUARD = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|Communication|(send|receive) failure|no answer|named no job")


class SlurmError(SchedulerError):
    """One of Slurm's commands failed."""


def may_have_arrived(error: SlurmError) -> bool:
    """Return whether the request may have reached Slurm despite this error, which is then no refusal."""
    return bool(_NO_ANSWER.search(str(error)))


def environment(keep: Collection[str] = ()) -> dict[str, str]:
    """Return the environment for Slurm's commands and new jobs. `keep` names more variables to pass on."""
    kept = {*_ACCESS, *keep}
    env = {
        name: value for name, value in os.environ.items() if name in kept or not _INHERITED.fullmatch(name)
    }
    if os.environ.get("SLURM_JOB_ID") in re.findall(r"\d+", env.get("TMPDIR", "")):
        del env["TMPDIR"]  # it is deleted when the enclosing job ends
    return env


def ask(
    *command: str,
    keep: Collection[str] = (),
    timeout_s: float | None = _TIMEOUT_S,
    waiting: Callable[[str], None] = lambda errors: None,
) -> str:
    """Run one of Slurm's commands and return its output. The command never outlives this call.

    `keep` names more variables to pass on. While the command runs, `waiting` is called with its error output
    so far.
    """
    deadline = time.monotonic() + (timeout_s or float("inf"))
    with _tethered(command, environment(keep)) as process:
        while True:
            try:
                out, err = (data.decode(errors="replace") for data in process.communicate(timeout=_TICK_S))
                break
            except subprocess.TimeoutExpired as late:
                if time.monotonic() > deadline:
                    raise SlurmError(f"{command[0]} gave no answer in {timeout_s} s") from None
                waiting((late.stderr or b"").decode(errors="replace"))
    if process.returncode < 0:
        raise SlurmError(f"{command[0]} gave no answer: it was killed by signal {-process.returncode}")
    if process.returncode:
        raise SlurmError(one_line(err or out or f"{command[0]} failed"))
    return out


@contextmanager
def _tethered(command: Sequence[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command that is killed when the block or this process ends, lest an orphaned sbatch submit."""
    with subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard:
        try:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=guard.pid,
            )
        except FileNotFoundError:
            raise SlurmError(f"{command[0]} is not on this machine's PATH") from None
        except OSError as error:
            raise SlurmError(f"{command[0]} cannot be run: {error.strerror}") from None
        with process:
            try:
                yield process
            finally:
                process.kill()


@cache
def config() -> dict[str, str]:
    """Return the cluster's settings, as `scontrol show config` prints them."""
    return dict(re.findall(r"^(\w+) += (.*)$", ask("scontrol", "show", "config"), re.M))


def require_cluster(name: str) -> None:
    if name != config()["ClusterName"]:
        raise SlurmError(f"its jobs were submitted on another cluster, {name}")


def version() -> tuple[int, ...]:
    """Return Slurm's release, such as (22, 5)."""
    return tuple(map(int, re.findall(r"\d+", config()["SLURM_VERSION"])[:2]))


def fields(text: str) -> dict[str, str]:
    """Parse the KEY=VALUE words of `scontrol show`. If a key appears twice, its first value counts."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def max_array_size() -> int:
    """Return the most jobs that the site allows in one array, or 1 if it allows no arrays."""
    tasks = re.findall(r"max_array_tasks=(\d+)", config().get("SchedulerParameters", ""))
    return max(1, min(map(int, [config()["MaxArraySize"], *tasks])))
