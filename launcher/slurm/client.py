"""Slurm's commands, and the environment that they are run in."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from results.errors import SchedulerError
from results.store.records import one_line

# What an enclosing job, MPI or torchrun leaves behind, and defaults that would outrank our options.
_INHERITED = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SALLOC|SQUEUE|SCANCEL|SACCT|SUBMITIT|PMI|PMIX|TORCHELASTIC)_.*"
    r"|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
# How to reach Slurm. submitit's own `clean_env` drops these too.
_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_TIMEOUT_S = 120
_TICK_S = 0.5
# Kills its process group when its input closes, which it does however this process ends.
_GUARD = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|Communication|(send|receive) failure|no answer|named no job")


class SlurmError(SchedulerError):
    """One of Slurm's commands failed."""


def may_have_arrived(error: SlurmError) -> bool:
    """Return whether the request may have reached Slurm despite this error, which is then no refusal."""
    return bool(_NO_ANSWER.search(str(error)))


def environment(keep: Collection[str] = ()) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if k in _ACCESS or k in keep or not _INHERITED.fullmatch(k)}
    if (job := os.environ.get("SLURM_JOB_ID")) and job in re.findall(r"\d+", env.get("TMPDIR", "")):
        del env["TMPDIR"]  # it goes when that job does
    return env


def ask(
    *command: str,
    keep: Collection[str] = (),
    timeout_s: float | None = _TIMEOUT_S,
    waiting: Callable[[str], None] = lambda said: None,
) -> str:
    """Runs one of Slurm's commands, and returns its output. The command never outlives this call.

    `keep` names more variables to pass on. `waiting` is called as it runs, with its error output so far.
    """
    deadline = time.monotonic() + (timeout_s or float("inf"))
    with _tethered(command, environment(keep)) as process:
        while True:
            try:
                out, err = (one.decode(errors="replace") for one in process.communicate(timeout=_TICK_S))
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
    """Start a command that ends with the block, or with this process. An orphaned sbatch could yet submit."""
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
    return dict(re.findall(r"^(\w+) += (.*)$", ask("scontrol", "show", "config"), re.M))


def require_cluster(name: str) -> None:
    if name != config()["ClusterName"]:
        raise SlurmError(f"its jobs were submitted on another cluster, {name}")


def version() -> tuple[int, ...]:
    """The release, as (22, 5)."""
    return tuple(map(int, re.findall(r"\d+", config()["SLURM_VERSION"])[:2]))


def fields(text: str) -> dict[str, str]:
    """The KEY=VALUE words of `scontrol show`. Of two with one key, the first counts."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def max_array_size() -> int:
    """A site that allows no arrays gets single jobs."""
    tasks = re.findall(r"max_array_tasks=(\d+)", config().get("SchedulerParameters", ""))
    return max(1, min(map(int, [config()["MaxArraySize"], *tasks])))
