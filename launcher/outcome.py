"""The command line's account of a run: its progress, its table, what is left, and the exit status."""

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
        console.print(f"\nThe sweep was cancelled.\nResults: {folder.results_csv}", soft_wrap=True)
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
    advise(console, merge, backend_of(merge.folder.plan.points).queued(merge.folder))
