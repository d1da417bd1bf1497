"""Submits a sweep's jobs, or shows what would be submitted."""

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
from launcher.slurm.script import Script
from results.errors import SchedulerError
from results.store.folder import SweepFolder
from results.store.origin import git_commit
from results.store.records import Ending, JobKind, JobRecord, Status, one_line
from results.units import counted
from workloads.spec import BadInput

_USUAL_ARRAY_SIZE = 1000
_SCRIPTS_SHOWN = 20
# Errors that are no refusal: the request may have got through.
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|Communication|(send|receive) failure|no answer|named no job")


def check_path(path: str) -> None:
    if "\\" in path or not path.isprintable():
        raise BadInput(f"Slurm cannot write its logs under {path!r}; name another folder with out=")


def show(monitor: Monitor, jobs: list[Job]) -> None:
    folder, listener = monitor.folder, monitor.listener
    for note in memory.preview(jobs):
        listener.note(note)
    size = site_of(jobs[0]).max_array_size or _USUAL_ARRAY_SIZE
    for number, (array, record, script) in enumerate(_prepare(folder, jobs, size)):
        listener.say(f"{script.file}: {_summary(array)}", "bold")
        for task, points in enumerate(record.tasks):
            listener.say(f"  job {task}: {', '.join(points)}")
        if number < _SCRIPTS_SHOWN:
            listener.say(f"\n{script.text}")


def submit(monitor: Monitor, jobs: list[Job]) -> None:
    """An array that sbatch refuses costs only its own points."""
    if not jobs:
        return
    folder, refusals, submitted = monitor.folder, [], False
    size = site_of(jobs[0]).max_array_size or client.max_array_size()
    for array, record, script in _prepare(folder, jobs, size):
        try:
            record = _hand_over(monitor, record, script)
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


def _hand_over(monitor: Monitor, unsent: JobRecord, script: Script) -> JobRecord:
    """Submit one array, and return its record with its id. It is first stored with all that finds the job."""
    folder, shown = monitor.folder, set[str]()

    def waiting(said: str) -> None:
        monitor.check()
        for line in said.split("\n")[:-1]:
            if line not in shown:
                shown.add(line)
                monitor.listener.say(one_line(line), "yellow")

    monitor.check()
    record = replace(unsent, cluster=client.config()["ClusterName"], user=str(os.getuid()))
    folder.write_job(record)
    try:
        record = replace(record, slurm_id=script.send(waiting))
    except KeyboardInterrupt:
        with suppress(client.SlurmError):  # so that the last lines can name the job
            queue.recover_unanswered(folder, tidy=False)
        raise
    except client.SlurmError as error:
        found, refused = None, False
        with suppress(client.SlurmError):
            found = queue.find_unanswered(record)
            refused = not found and not _NO_ANSWER.search(str(error))
        if refused:
            folder.write_job(unsent)
            raise Refused(str(error)) from None
        if not found:
            advice = (
                f"shardsweep resume {shlex.quote(str(folder.path))} finds out, and submits what is missing"
            )
            raise SchedulerError(f"{error}; Slurm may have taken the job all the same: {advice}") from None
        record = found
    folder.write_job(record)
    return record


def _prepare(folder: SweepFolder, jobs: list[Job], size: int) -> Iterator[tuple[Array, JobRecord, Script]]:
    # Job ids are reused, and differ between clusters. It takes this name too to make a job ours.
    name = f"shardsweep-{uuid.uuid4().hex[:8]}"
    commit = git_commit(folder.plan.directory)
    for array in arrange(jobs, size, site_of(jobs[0]).max_jobs):
        tasks = [[point.id for point in job.points] for job in array.jobs]
        chain = "" if array.chain is None else f"-{array.chain}"
        record = folder.new_job(
            JobKind.BATCH, tasks, nodes=array.shape.nodes, slurm_name=name + chain, commit=commit
        )
        yield array, record, Script(folder, record, array)


def _summary(array: Array) -> str:
    points = sum(len(job.points) for job in array.jobs)
    spread = f" in an array of {len(array.jobs)}" if len(array.jobs) > 1 else ""
    return f"{_nodes(array)}, {counted(points, 'point')}{spread}"


def _nodes(array: Array) -> str:
    nodes, ranks = array.shape.nodes, array.shape.ranks_per_node
    unit = "GPU" if array.shape.gpus else "rank"
    return f"{counted(nodes, 'node')} × {counted(ranks, unit)}"
