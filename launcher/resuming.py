"""Runs points of a folder that already exists, for `resume` and `append=true`. All of it needs the lock."""

from collections.abc import Collection, Sequence

from rich.console import Console

from launcher.backends.base import Launch, Refused, backend_of
from launcher.execution import execute, print_notes
from launcher.monitor import locking
from results.errors import SchedulerError
from results.store import copies, retries
from results.store.folder import SweepFolder
from results.store.records import Point
from results.tables.merge import Merge
from workloads.spec import BadInput


def settle(folder: SweepFolder) -> set[str]:
    """End the points whose launcher or job has ended, and return those that a scheduler still has."""
    backend = backend_of(folder.plan.points)
    locking.settle_attached(folder)
    try:
        return {point.id for task in backend.look_up(folder, settle=True) for point in task.points}
    except SchedulerError as error:
        raise BadInput(
            f"the sweep may still have jobs, and {backend.name} cannot be asked: {error}"
        ) from None


def run(
    console: Console, folder: SweepFolder, launch: Launch, points: Sequence[Point], keep: Collection[str] = ()
) -> int:
    """Run the points afresh. Those in `keep` show their result until they have a new one."""
    print_notes(console, copies.notes(folder))
    moved = {point.id: retries.make_pending(folder, point, point.id in keep) for point in points}
    try:
        status = execute(console, folder, launch)
    except Refused:
        for name, attempt in moved.items():
            if attempt:
                folder.put_back(name, attempt)
        Merge(folder).write()
        raise
    for point in folder.plan.points:
        retries.tidy(folder, point)
    return status
