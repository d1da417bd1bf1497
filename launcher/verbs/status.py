"""Brings results.csv up to date and shows every point, with the reason why Slurm keeps a job waiting."""

import argparse
from contextlib import ExitStack

from launcher.backends.base import backend_of
from launcher.execution import advise, exit_status
from launcher.monitor import locking
from results.display import terminal
from results.errors import SchedulerError
from results.store.folder import SweepFolder
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    backend = backend_of(folder.plan.points)
    tasks, notes, driven = backend.queued(folder), [], False
    with ExitStack() as stack:
        # Only the holder of the lock may end points. Anyone else just looks.
        try:
            stack.enter_context(locking.lock(folder, patience_s=0))
            locking.settle_attached(folder)
            ours = True
        except locking.Busy as busy:
            notes.append(str(busy))
            ours, driven = False, True
        except OSError:
            ours = False
        try:
            tasks = backend.look_up(folder, settle=ours)
        except SchedulerError as error:
            notes.append(f"{backend.name} cannot be asked, so unfinished rows may be out of date: {error}")

    merge = Merge(folder)
    for task in tasks:
        for point in task.points:
            if task.state and not merge.states[point.id].final:
                merge.rows[point.id]["reason"] = str(task)
    try:
        merge.write()
    except OSError as error:
        notes.append(f"results.csv cannot be written: {error.strerror}")
    terminal.print_results(console, merge)
    for note in notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)
    if not driven:
        advise(console, merge, tasks)
    return exit_status(merge, waiting=True)
