"""This module shows a run in the terminal: its progress, its table, and what is left to do."""

import shlex
from collections.abc import Collection, Sequence

from rich.console import Console

from launcher.backends.base import Launch, Queued, backend_of
from launcher.monitor.locking import Cancelled
from launcher.monitor.terminal import Terminal
from launcher.run import run
from results.display import terminal
from results.store.folder import FolderGone, SweepFolder
from results.store.records import Point, Status
from results.store.state import NO_RESULT, UNFINISHED
from results.tables.merge import Merge
from results.units import counted


def run_and_show(
    console: Console, folder: SweepFolder, points: Sequence[Point], launch: Launch, keep: Collection[str] = ()
) -> int:
    """Call `run` with the terminal as its listener, print the table, and return the exit status."""
    listener = Terminal(console)
    try:
        run(folder, points, listener, launch, keep)
    except Cancelled:
        console.print("\nThe sweep was cancelled.")
        terminal.print_files(console, folder)
        return 1
    except (KeyboardInterrupt, OSError) as error:
        if listener.merge and not isinstance(error, FolderGone):
            _conclude(console, listener.merge)
        raise
    assert listener.merge
    _conclude(console, listener.merge, table=not launch.detach)
    return exit_status(listener.merge, waiting=launch.detach)


def print_notes(console: Console, notes: Sequence[str]) -> None:
    for note in notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)


def exit_status(merge: Merge, waiting: bool = False) -> int:
    """Return 1 if a point went wrong, and else 0. With `waiting`, an unfinished point is not wrong."""
    fine = (Status.OK, Status.SKIPPED, Status.OOM, *(UNFINISHED if waiting else ()))
    return 0 if all(status in fine for status in _statuses(merge)) else 1


def _statuses(merge: Merge) -> list[object]:
    """Return the status of each row, and of each retry that has not replaced its row."""
    statuses: list[object] = [row["status"] for row in merge.rows.values()]
    return statuses + [retry.status for retry in merge.retries.values()]


def advise(console: Console, merge: Merge, queued: Sequence[Queued]) -> None:
    """Print which points have no result yet, and the commands that deal with them."""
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
    advise(console, merge, backend_of(merge.folder.plan.points).queued(merge.folder))
