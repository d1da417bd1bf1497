"""This module holds every use of submitit, including its private API. Nothing else imports submitit.

submitit writes our sbatch scripts, but `SlurmExecutor.submit` does not send them, because it:

- shows no script until it has submitted one, and needs Slurm even to be constructed. A dry run needs neither;
- reads `%j`, `%t`, `%a` and `%A` in the folder's name as patterns, so it writes outside the folder, or raises
  after sbatch has taken the job;
- runs sbatch in this process's environment. Its `clean_env` changes that for all threads, and drops
  SLURM_CONF;
- keeps sbatch's messages until sbatch exits, which on a full queue takes minutes;
- always asks for a signal 90 s before the time limit, which would kill the ranks;
- gives the job its pickle only after sbatch returns, so a launcher that dies between the two leaves a job
  that cannot run;
- ignores SIGTERM in the job, so a cancelled or pre-empted job keeps its GPUs until it is killed.

tests/launcher/slurm/test_submitit_internals.py fails when one of the names below moves.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from submitit.slurm import slurm


@dataclass(frozen=True)
class TaskPlace:
    """A TaskPlace says which Slurm job this process belongs to, and which of its tasks it is."""

    job_id: str  # as squeue shows it: 12_3 in an array
    raw_job_id: str
    index: int  # among the step's tasks
    hostnames: list[str]  # of the job's nodes


def task_place() -> TaskPlace:
    found = slurm.SlurmJobEnvironment()
    return TaskPlace(found.job_id, found.raw_job_id, found.global_rank, found.hostnames)


def hostnames(node_list: str) -> list[str]:
    """Return the names in a node list such as `gpu[01-03],big1`."""
    return list(slurm._parse_node_list(node_list))


def accounts(sacct_output: str) -> dict[str, dict[str, str]]:
    """Return the rows of `sacct --parsable2` by job id. A range of array jobs gives a row for each job."""
    return slurm.SlurmInfoWatcher().read_info(sacct_output)


def sbatch_script(options: Mapping[str, Any], commands: list[str]) -> str:
    """Return the text of a script whose log is appended to.

    `options` must have `nodes`, `time` and `output`.
    """
    text = slurm._make_sbatch_string(
        command=commands[-1],
        folder=".",  # only for the names of logs, which `output` replaces
        job_name=None,  # type: ignore[arg-type]
        wckey=None,  # type: ignore[arg-type]
        setup=commands[:-1],
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters=dict(options),
    )
    if "signal" in options:
        return text
    lines = text.splitlines(keepends=True)
    lines.remove(next(line for line in lines if line.startswith("#SBATCH --signal=")))
    return "".join(lines)
