"""Submits a sweep's jobs, or shows what would be submitted."""

import os
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console

from launcher.backends.base import Refused
from launcher.backends.slurm import memory
from launcher.backends.slurm.arrays import Array, arrange, site_of
from launcher.backends.slurm.script import Script
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job
from launcher.slurm import client
from results.store.folder import SweepFolder
from results.store.records import Ending, JobKind, JobRecord, Status
from results.units import counted
from workloads.spec import BadInput

_USUAL_ARRAY_SIZE = 1000
_SCRIPTS_SHOWN = 20


def check_path(path: str) -> None:
    if "\\" in path or not path.isprintable():
        raise BadInput(f"Slurm cannot write its logs under {path!r}; name another folder with out=")


def show(console: Console, folder: SweepFolder, jobs: list[Job]) -> None:
    for note in memory.preview(jobs):
        console.print(f"note: {note}", style="yellow", soft_wrap=True)
    size = site_of(jobs[0]).max_array_size or _USUAL_ARRAY_SIZE
    for number, (array, record, script) in enumerate(_prepare(folder, jobs, size)):
        console.print(f"{script.file}: {_summary(array)}", style="bold", soft_wrap=True)
        for task, points in enumerate(record.tasks):
            console.print(f"  job {task}: {', '.join(points)}", soft_wrap=True)
        if number < _SCRIPTS_SHOWN:
            console.print(f"\n{script.text}", soft_wrap=True)


def submit(monitor: Monitor, jobs: list[Job]) -> None:
    """An array that sbatch refuses costs only its own points."""
    if not jobs:
        return
    folder, refusals, submitted = monitor.folder, [], False
    size = site_of(jobs[0]).max_array_size or client.max_array_size()
    for array, record, script in _prepare(folder, jobs, size):
        try:
            with _uninterrupted():
                cluster, user = client.config()["ClusterName"], str(os.getuid())
                record = replace(record, slurm_id=script.send(), cluster=cluster, user=user)
                folder.write_job(record)
        except client.SlurmError as error:
            refusals.append((array, f"{error} (for {_nodes(array)})"))
        else:
            submitted = True
            monitor.console.print(f"Submitted job {record.slurm_id}: {_summary(array)}", soft_wrap=True)
    if not submitted:
        raise Refused(refusals[0][1])
    for array, reason in refusals:
        for point in monitor.unfinished(array.jobs):
            monitor.end(point, Ending(Status.FAILED, reason))


def _prepare(folder: SweepFolder, jobs: list[Job], size: int) -> Iterator[tuple[Array, JobRecord, Script]]:
    # Job ids are reused, and differ between clusters. It takes this name too to make a job ours.
    name = f"shardsweep-{uuid.uuid4().hex[:8]}"
    for array in arrange(jobs, size, site_of(jobs[0]).max_jobs):
        tasks = [[point.id for point in job.points] for job in array.jobs]
        lane = "" if array.lane is None else f"-{array.lane}"
        record = folder.new_job(JobKind.BATCH, tasks, nodes=array.shape.nodes, slurm_name=name + lane)
        yield array, record, Script(folder, record, array)


def _summary(array: Array) -> str:
    points = sum(len(job.points) for job in array.jobs)
    spread = f" in an array of {len(array.jobs)}" if len(array.jobs) > 1 else ""
    return f"{_nodes(array)}, {counted(points, 'point')}{spread}"


def _nodes(array: Array) -> str:
    nodes, ranks = array.shape.nodes, array.shape.ranks_per_node
    unit = "GPU" if array.shape.gpus else "rank"
    return f"{counted(nodes, 'node')} × {counted(ranks, unit)}"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits, in sbatch too, until the id is on disk: a job without one could not be followed."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt
