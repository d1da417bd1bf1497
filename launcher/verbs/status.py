"""Brings results.csv up to date and shows where the points stand, and why Slurm keeps a job waiting."""

import argparse
import gc
from contextlib import ExitStack

from launcher.backends.base import backend_of
from launcher.monitor import locking
from launcher.outcome import advise, exit_status, print_notes
from launcher.planning.stored import checked_plan
from results.display import terminal
from results.errors import SchedulerError
from results.store import copies
from results.store.folder import CachedFolder
from results.store.records import Status
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("--all", action="store_true", help="show every point of a large sweep, not a summary")


def main(args: argparse.Namespace) -> int:
    gc.disable()  # a large sweep's records all stay in use, and searching them for garbage takes seconds
    try:
        return _status(args)
    finally:
        gc.enable()


def _status(args: argparse.Namespace) -> int:
    folder, console = CachedFolder(args.folder), terminal.make_console()
    backend = backend_of(checked_plan(folder).points)
    tasks, notes, driven = backend.queued(folder), copies.notes(folder), False
    unlocked = False
    with ExitStack() as stack:
        # Only the holder of the lock may end points. Anyone else just looks.
        try:
            stack.enter_context(locking.lock(folder, timeout_s=0, strict=True))
            locking.settle_attached(folder)
            ours = True
        except locking.Busy as busy:
            notes.append(str(busy))
            ours, driven = False, True
        except locking.NoLocks:
            ours, unlocked = False, True
        except OSError:
            ours = False
        try:
            tasks = backend.look_up(folder, settle=ours)
        except SchedulerError as error:
            notes.append(f"{backend.name} cannot be asked, so unfinished rows may be out of date: {error}")

    merge = Merge(folder)
    if unlocked and any(state.status == Status.RUNNING for state in merge.states.values()):
        notes.append(
            "this file system has no locks, so a point that was cut short is `running` until `resume`"
        )
    for task in tasks:
        for point in task.points:
            if task.state and not merge.states[point.id].final:
                merge.rows[point.id]["reason"] = str(task)
    try:
        merge.write()
    except OSError as error:
        notes.append(f"results.csv cannot be written: {error.strerror}")
    terminal.print_results(console, merge, args.all)
    print_notes(console, notes)
    if not driven:
        advise(console, merge, tasks)
    return exit_status(merge, waiting=True)
