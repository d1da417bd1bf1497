"""Takes points to their results, for a new sweep and a resumed one alike."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console

from launcher.backends import forecast, local
from launcher.backends.slurm import arrays, batch, memory, queue
from launcher.backends.slurm.allocation import Allocation
from launcher.monitor.locking import Cancelled
from launcher.monitor.progress import Monitor
from launcher.planning import jobs
from launcher.planning.jobs import Job
from launcher.slurm import client
from results.display import terminal
from results.store.folder import SweepFolder
from results.store.records import Point
from results.store.state import UNFINISHED
from results.tables.merge import Merge
from results.units import counted
from workloads.registry import spec_for
from workloads.spec import BadInput


@dataclass(frozen=True)
class Launch:
    """Jobs, and the way to start them."""

    jobs: list[Job]
    start: Callable[[Monitor, list[Job]], None]
    detach: bool = False
    notes: Sequence[str] = ()  # for the user, before the jobs start


def prepare(points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None = None) -> Launch:
    """Everything that can be checked, or must be downloaded, before the first job."""
    launch = Launch(jobs.group(points, isolate), local.run, detach)
    if points and points[0].config["launcher"]["name"] == "slurm":
        try:
            client.config()
        except client.SlurmError as error:
            raise BadInput(f"launcher=slurm, but {error}; dry_run=true needs no Slurm") from None
        if allocation := Allocation.find(points[0].config["launcher"]["in_allocation"]):
            launch = Launch(launch.jobs, allocation.run, notes=allocation.check(launch.jobs, detach))
        else:
            sized, notes = memory.request(arrays.pack(launch.jobs))
            launch = Launch(sized, batch.submit, detach, notes)
    else:
        local.check_machine(points)
    if points and points[0].forecast:
        forecast.check(points, resumed)
        launch = Launch(launch.jobs, forecast.run)
    for point in points:
        spec_for(point.config["workload"]["name"]).fetch(point.config)
    return launch


def drive(console: Console, folder: SweepFolder, launch: Launch) -> int:
    """For the holder of the folder's lock. Also follows the jobs that an earlier launcher left queued."""
    for note in launch.notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)
    folder.keep_reserve()
    monitor = Monitor(folder, console)
    try:
        with monitor:
            launch.start(monitor, launch.jobs)
            if not launch.detach:
                queue.follow(monitor)
    except Cancelled:
        console.print(f"\nThe sweep was cancelled.\nResults: {folder.results_csv}", soft_wrap=True)
        return 1
    except (KeyboardInterrupt, OSError):
        _conclude(console, monitor.merge)
        raise
    _conclude(console, monitor.merge, table=not launch.detach)
    return exit_status(monitor.merge, waiting=launch.detach)


def exit_status(merge: Merge, waiting: bool = False) -> int:
    fine = ("ok", "skipped", "oom", *(UNFINISHED if waiting else ()))
    return 0 if all(row["status"] in fine for row in merge.rows.values()) else 1


def advise(console: Console, merge: Merge, queued: list[queue.Task]) -> None:
    """What is left, and the commands that deal with it."""
    path = shlex.quote(str(merge.folder.path))
    if queued:
        ids = ", ".join(dict.fromkeys(task.job.slurm_id for task in queued))
        points = sum(len(task.points) for task in queued)
        lines = [
            f"Still queued or running in Slurm: {counted(points, 'point')} (job ids: {ids})",
            f"  look:    shardsweep status {path}",
            f"  follow:  shardsweep resume {path}",
            f"  cancel:  shardsweep cancel {path}",
        ]
        console.print("\n".join(lines), soft_wrap=True)
    elif any(row["status"] in (*UNFINISHED, "cancelled") for row in merge.rows.values()):
        console.print(f"To run the rest: shardsweep resume {path}", soft_wrap=True)


def _conclude(console: Console, merge: Merge, table: bool = True) -> None:
    console.print()
    if table:
        terminal.print_results(console, merge)
    if not (queued := queue.submitted(merge.folder)):
        merge.folder.reserve.unlink(missing_ok=True)
    advise(console, merge, queued)
