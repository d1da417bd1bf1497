"""Runs planned points to their results, for a new sweep and a resumed one alike."""

import shlex
from collections.abc import Sequence

from rich.console import Console

from launcher.backends.base import Launch, Queued, backend_of
from launcher.config import secrets
from launcher.monitor.locking import Cancelled
from launcher.monitor.progress import Monitor
from launcher.planning.project import require_same_project
from results.display import terminal
from results.store.folder import FolderGone, SweepFolder
from results.store.records import Point, Status
from results.store.state import NO_RESULT, UNFINISHED
from results.tables.merge import Merge
from results.units import counted
from workloads.registry import config_of, spec_of
from workloads.spec import allow_imports_from


def prepare(points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None = None) -> Launch:
    """Check all that can be checked, and download what is needed, before the first job."""
    if resumed:
        allow_imports_from(resumed.plan.directory)
        require_same_project(resumed, points)
        secrets.take_from_environment(resumed, points)
    backend = backend_of(resumed.plan.points if resumed else points)
    launch = backend.prepare(points, isolate, detach, resumed)
    for point in points:
        spec_of(point.config).fetch(config_of(point))
    return launch


def execute(console: Console, folder: SweepFolder, launch: Launch) -> int:
    """Start the jobs, follow them and any that were already queued, and print the table. Needs the lock."""
    print_notes(console, launch.notes)
    folder.keep_reserve()
    monitor = Monitor(folder, console)
    try:
        with monitor:
            launch.start(monitor, launch.jobs)
            if not launch.detach:
                backend_of(folder.plan.points).follow(monitor)
    except Cancelled:
        console.print(f"\nThe sweep was cancelled.\nResults: {folder.results_csv}", soft_wrap=True)
        return 1
    except FolderGone:
        raise
    except (KeyboardInterrupt, OSError):
        _conclude(console, monitor.merge)
        raise
    _conclude(console, monitor.merge, table=not launch.detach)
    return exit_status(monitor.merge, waiting=launch.detach)


def print_notes(console: Console, notes: Sequence[str]) -> None:
    for note in notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)


def exit_status(merge: Merge, waiting: bool = False) -> int:
    fine = (Status.OK, Status.SKIPPED, Status.OOM, *(UNFINISHED if waiting else ()))
    return 0 if all(status in fine for status in _statuses(merge)) else 1


def _statuses(merge: Merge) -> list[object]:
    """Those of the rows, and of the retries that have not replaced theirs."""
    return [*(row["status"] for row in merge.rows.values()), *(one.status for one in merge.retries.values())]


def advise(console: Console, merge: Merge, queued: Sequence[Queued]) -> None:
    """Print what is left, and the commands that deal with it."""
    path = shlex.quote(str(merge.folder.path))
    for point, retry in merge.retries.items():
        why = f": {retry.reason}" if retry.reason else ""
        console.print(
            f"{point} shows its earlier result, as its retry is {retry.status}{why}", soft_wrap=True
        )
    if queued:
        ids = ", ".join(dict.fromkeys(task.scheduler_id for task in queued))
        points = sum(len(task.points) for task in queued)
        scheduler = backend_of(merge.folder.plan.points).name
        lines = [
            f"Still queued or running in {scheduler}: {counted(points, 'point')} (job ids: {ids})",
            f"  look:    shardsweep status {path}",
            f"  follow:  shardsweep resume {path}",
            f"  cancel:  shardsweep cancel {path}",
        ]
        console.print("\n".join(lines), soft_wrap=True)
    elif any(status in NO_RESULT for status in _statuses(merge)):
        console.print(f"To run the rest: shardsweep resume {path}", soft_wrap=True)


def _conclude(console: Console, merge: Merge, table: bool = True) -> None:
    console.print()
    if table:
        terminal.print_results(console, merge)
    if not (queued := backend_of(merge.folder.plan.points).queued(merge.folder)):
        merge.folder.reserve.unlink(missing_ok=True)
    advise(console, merge, queued)
