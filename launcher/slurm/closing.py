"""This module completes a sweep's CSV files when its last job ends and no launcher is following it.

Every batch script ends by calling `after_task`, which writes the files if its job was the last. That cannot
happen if a node dies, a set-up line fails or a waiting job is cancelled. So a launcher that leaves jobs in
the queue also submits a small closing job, which Slurm starts after all of them have ended. If the last job
has written the files, it cancels the closing job, which then never runs.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from launcher.config import secrets
from launcher.monitor import locking
from launcher.planning.jobs import Job
from launcher.slurm import client, queue, script, submitit_internals
from launcher.slurm.arrays import sbatch_options, site_of
from launcher.slurm.keys import minutes
from results.store import copies
from results.store.folder import SweepFolder
from results.store.records import JobRecord
from results.tables.merge import Merge

_SCRIPT = "closing.sh"
_NAME_SUFFIX = "-csv"
_MOST_MINUTES = 15
_LOCK_TIMEOUT_S = 10
_SBATCH_TIMEOUT_S = 30  # on a full queue, sbatch would keep trying for minutes
# The closing job copies these options of the sweep, which say where the user may submit.
_SITE_OPTIONS = (
    "partition",
    "account",
    "qos",
    "constraint",
    "mem-per-cpu",
    "reservation",
    "wckey",
    "comment",
)
# squeue shows a job that Slurm is ending as COMPLETING. Only its reason tells the state that will follow.
_STATE_BY_REASON = {"TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL", "OutOfMemory": "OUT_OF_MEMORY"}


def submit(folder: SweepFolder) -> str | None:
    """Submit a closing job in place of any earlier one, and return its id. Return None if nothing is queued.

    Raise `SlurmError` if sbatch refuses it.
    """
    tasks = queue.submitted(folder)
    if not tasks:
        return None
    earlier = _waiting_closing_jobs(folder, copies.jobs_writing_here(folder))
    smallest = min(tasks, key=lambda task: task.points[0].processes)
    like, newest = Job(smallest.points), tasks[-1].job
    site = site_of(like)
    file = folder.job_dir(newest.name) / _SCRIPT
    common = {
        "job-name": newest.slurm_name + _NAME_SUFFIX,
        "output": str(file.with_suffix(".log")).replace("%", "%%"),
        "time": min(minutes(site.time), _MOST_MINUTES),
        "dependency": "afterany:" + ":".join(dict.fromkeys(task.job.slurm_id for task in tasks)),
    }
    lines = [*secrets.shell_filter(folder.secrets), script.closing_command(folder, site)]
    refusals = []
    for options in _requests(like):
        text = submitit_internals.sbatch_script(options | common, lines)
        file.write_text(text, encoding="utf-8", errors="surrogateescape")
        try:
            job_id = script.sbatch(file, options, timeout_s=_SBATCH_TIMEOUT_S)
        except client.SlurmError as error:
            refusals.append(error)
            if client.may_have_arrived(error):
                break
        else:
            _scancel(earlier)
            return job_id
    raise refusals[0]


def _requests(like: Job) -> Iterator[dict[str, Any]]:
    """Yield a request for one CPU, and then the request of the job `like`, for sites that demand GPUs."""
    options = sbatch_options(like)
    yield {name: options[name] for name in _SITE_OPTIONS if name in options} | {
        "nodes": 1,
        "ntasks-per-node": 1,
    }
    yield {name: value for name, value in options.items() if name not in ("hold", "mail-type")}


def cancel(folder: SweepFolder, jobs: Sequence[JobRecord]) -> None:
    """Cancel the waiting closing jobs that were submitted for these jobs."""
    _scancel(_waiting_closing_jobs(folder, jobs))


def _waiting_closing_jobs(folder: SweepFolder, jobs: Sequence[JobRecord]) -> list[str]:
    closed = [job for job in jobs if (folder.job_dir(job.name) / _SCRIPT).exists()]
    if not closed:
        return []
    names = ",".join({job.slurm_name + _NAME_SUFFIX for job in closed})
    users = ",".join({job.user for job in closed})
    options = ("--noheader", "--all", "--states=PENDING", "--format=%i", f"--name={names}", f"--user={users}")
    with suppress(client.SlurmError):  # a closing job that is left over only writes the same files again
        return client.ask("squeue", *options).split()
    return []


def _scancel(job_ids: list[str]) -> None:
    if job_ids:
        with suppress(client.SlurmError):
            client.ask("scancel", "--state=PENDING", *job_ids)


def after_all(folder: SweepFolder) -> None:
    """Record how the sweep's jobs ended, and write its CSV files. The closing job calls this."""
    with suppress(locking.Busy), locking.lock(folder, _LOCK_TIMEOUT_S):  # a busy folder has a launcher
        queue.settle(folder, queue.submitted(folder))
    folder.reserve.write(Merge(folder).write)
    if not queue.submitted(folder):
        folder.reserve.release()


def after_task(folder: SweepFolder, name: str) -> None:
    """Write the sweep's CSV files if this job, a task of the batch `name`, was the last to owe a result."""
    if locking.is_locked(folder):  # the launcher writes them, or submits a closing job when it leaves
        return
    jobs = copies.jobs_writing_here(folder)
    index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    tasks = queue.look_up(queue.submitted(folder))
    for task in tasks:
        if (task.job.name, task.index) == (name, index):
            if not _is_being_ended(task):
                return  # it is requeued, or it failed, and only the closing job can learn its final state
            # `scancel --me` also cancels the closing job, so this job records its own end.
            task.state = _STATE_BY_REASON.get(task.reason, "CANCELLED")
            queue.end_points(folder, task)
    if any(task.ended for task in tasks):
        with suppress(locking.Busy), locking.lock(folder, _LOCK_TIMEOUT_S):
            queue.settle(folder, queue.submitted(folder))
    if tasks and queue.submitted(folder):
        return
    folder.reserve.release()
    Merge(folder).write()
    cancel(folder, jobs)


def _is_being_ended(task: queue.Task) -> bool:
    """Return whether Slurm is ending the job that this process runs in, and will not start it again."""
    if task.state != "COMPLETING":
        return False
    restarts = client.ask("squeue", "--noheader", "--states=all", f"--jobs={task.id}", "--Format=RestartCnt:")
    return restarts.strip() == os.environ.get("SLURM_RESTART_COUNT", "0")
