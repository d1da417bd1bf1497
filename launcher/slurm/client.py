"""Slurm's commands, and the environment that they are run in."""

import os
import re
import subprocess
from collections.abc import Collection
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


class SlurmError(SchedulerError):
    """One of Slurm's commands failed."""


def environment(keep: Collection[str] = ()) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if k in _ACCESS or k in keep or not _INHERITED.fullmatch(k)}
    if (job := os.environ.get("SLURM_JOB_ID")) and job in re.findall(r"\d+", env.get("TMPDIR", "")):
        del env["TMPDIR"]  # it goes when that job does
    return env


def ask(*command: str, keep: Collection[str] = (), timeout_s: float | None = _TIMEOUT_S) -> str:
    """Runs one of Slurm's commands, and returns its output. `keep` names more variables to pass on."""
    try:
        done = subprocess.run(
            command,
            env=environment(keep),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on this machine's PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {timeout_s} s") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(one_line(done.stderr or done.stdout or f"{command[0]} failed"))
    return done.stdout


@cache
def config() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*)$", ask("scontrol", "show", "config"), re.M))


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
