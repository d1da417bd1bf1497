"""This module submits a sweep's jobs with sbatch, or shows what a dry run would submit."""

import os
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.backends.base import Refused
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job
from launcher.slurm import client, memory, queue
from launcher.slurm.arrays import Array, arrange, site_of
from launcher.slurm.script import Script, sbatch
from results.errors import SchedulerError
from results.store.folder import SweepFolder
from results.store.origin import git_commit
from results.store.records import Ending, JobKind, JobRecord, Status, one_line
from results.units import counted
from workloads.spec import BadInput

_USUAL_ARRAY_SIZE = 1000
_SCRIPTS_LISTED = 10
_LONGEST_NAME = 40


def check_path(path: str) -> None:
    """Raise `BadInput` if Slurm cannot write its logs under this path."""
    if "\\" in path or not path.isprintable():
        raise BadInput(f"Slurm cannot write its logs under {path!r}; name another folder with out=")


def show(monitor: Monitor, jobs: list[Job]) -> None:
    """Write the sbatch scripts of a dry run, list them, and show the text of the first."""
    folder, listener = monitor.folder, monitor.listener
    for note in memory.preview(jobs):
        listener.note(note)
    size = site_of(jobs[0]).max_array_size or _USUAL_ARRAY_SIZE
    scripts = [(array, script) for array, _, script in _write_scripts(folder, jobs, size)]
    listener.say(f"Wrote {counted(len(scripts), 'sbatch script')} in {folder.path}:", "bold")
    for array, script in scripts[:_SCRIPTS_LISTED]:
        listener.say(f"  {script.file.relative_to(folder.path)}: {_summary(array)}")
    if len(scripts) > _SCRIPTS_LISTED:
        listener.say(f"  … and {len(scripts) - _SCRIPTS_LISTED} more")
    _, first = scripts[0]
    listener.say("")
    listener.say(f"This is {first.file.relative_to(folder.path)}:", "bold")
    listener.quote(first.text)


def submit(monitor: Monitor, jobs: list[Job]) -> None:
    """Submit the jobs as arrays. If sbatch refuses an array, only the points of that array fail.

    Raise `Refused` if it refuses all of them.
    """
    if not jobs:
        return
    refusals, submitted = [], False
    size = site_of(jobs[0]).max_array_size or client.max_array_size()
    for array, record, script in _write_scripts(monitor.folder, jobs, size):
        try:
            record = _submit_array(monitor, record, script)
        except Refused as error:
            refusals.append((array, f"{error} (for {_nodes(array)})"))
        else:
            submitted = True
            monitor.listener.say(f"Submitted job {record.slurm_id}: {_summary(array)}")
    if not submitted:
        raise Refused(refusals[0][1])
    for array, reason in refusals:
        for point in monitor.unfinished(array.jobs):
            monitor.end(point, Ending(Status.FAILED, reason))


def _submit_array(monitor: Monitor, unsent: JobRecord, script: Script) -> JobRecord:
    """Submit one array, and return its record with the id that Slurm gave it."""
    folder = monitor.folder
    shown: set[str] = set()

    def show_errors(errors: str) -> None:
        monitor.check()
        for line in errors.split("\n")[:-1]:
            if line not in shown:
                shown.add(line)
                monitor.listener.say(one_line(line), "yellow")

    monitor.check()
    # The record is stored first, so that the job can be found if the launcher dies during sbatch.
    record = replace(unsent, cluster=client.config()["ClusterName"], user=str(os.getuid()))
    folder.write_job(record)
    try:
        record = replace(record, slurm_id=sbatch(script.file, script.options, waiting=show_errors))
    except KeyboardInterrupt:
        with suppress(client.SlurmError):  # so that the launcher's last lines can name the job
            queue.recover_unanswered(folder, tidy=False)
        raise
    except client.SlurmError as error:
        found, refused = None, False
        with suppress(client.SlurmError):
            found = queue.find_unanswered(record)
            refused = not found and not client.may_have_arrived(error)
        if refused:
            folder.write_job(unsent)
            raise Refused(str(error)) from None
        if not found:
            resume = f"shardsweep resume {shlex.quote(str(folder.path))}"
            raise SchedulerError(
                f"{error}; Slurm may have taken the job all the same: "
                f"{resume} finds out, and submits what is missing"
            ) from None
        record = found
    folder.write_job(record)
    return record


def _write_scripts(
    folder: SweepFolder, jobs: list[Job], size: int
) -> Iterator[tuple[Array, JobRecord, Script]]:
    """Group the jobs into arrays of at most `size`, and write each array's record and script in turn."""
    site = site_of(jobs[0])
    name = _job_name(site.job_name or folder.path.resolve().name)
    commit = git_commit(folder.plan.directory)
    for array in arrange(jobs, size, site.max_jobs):
        record = folder.new_job(
            JobKind.BATCH,
            [_point_ids(job) for job in array.jobs],
            nodes=array.shape.nodes,
            slurm_name=name if array.chain is None else f"{name}-{array.chain}",
            commit=commit,
        )
        yield array, record, Script(folder, record, array)


def _point_ids(job: Job) -> list[str]:
    return [point.id for point in job.points]


def _job_name(sweep: str) -> str:
    """Return a name for squeue that starts with the sweep's name, as squeue cuts long names short.

    The random suffix identifies the jobs of one submission, since Slurm reuses job ids.
    """
    readable = re.sub(r"[^\w.+-]+", "_", sweep)[:_LONGEST_NAME]
    return f"{readable}-{uuid.uuid4().hex[:8]}"


def _summary(array: Array) -> str:
    points = sum(len(job.points) for job in array.jobs)
    spread = f" in an array of {len(array.jobs)}" if len(array.jobs) > 1 else ""
    return f"{_nodes(array)}, {counted(points, 'point')}{spread}"


def _nodes(array: Array) -> str:
    nodes, ranks = array.shape.nodes, array.shape.ranks_per_node
    unit = "GPU" if array.shape.gpus else "rank"
    return f"{counted(nodes, 'node')} × {counted(ranks, unit)}"
