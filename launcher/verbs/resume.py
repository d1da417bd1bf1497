"""Runs the points that have no final result, from the stored plan, and follows jobs that are still queued."""

import argparse

from launcher.backends.base import Refused, backend_of
from launcher.execution import execute, prepare
from launcher.monitor import locking
from launcher.planning.stored import checked_plan
from results.display import terminal
from results.errors import SchedulerError
from results.store.folder import SweepFolder
from results.store.records import Status
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput

_NOT_RUN = (Status.PENDING, Status.RUNNING, Status.CANCELLED)
_FAILED = (Status.FAILED, Status.TIMEOUT, Status.OOM, Status.WRONG)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("--retry-failed", action="store_true", help=f"also run: {', '.join(_FAILED)}")
    parser.add_argument("--detach", action="store_true", help="return once Slurm has the jobs")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    plan = checked_plan(folder)
    backend = backend_of(plan.points)
    backend.check(folder, args.detach)
    with locking.lock(folder):
        locking.settle_attached(folder)
        try:
            queued = {point.id for task in backend.look_up(folder, settle=True) for point in task.points}
        except SchedulerError as error:
            raise BadInput(
                f"the sweep may still have jobs, and {backend.name} cannot be asked: {error}"
            ) from None
        rows = Merge(folder).rows
        wanted = _NOT_RUN + (_FAILED if args.retry_failed else ())
        points = [p for p in plan.points if rows[p.id]["status"] in wanted and p.id not in queued]
        launch = prepare(points, plan.isolate, args.detach, folder)
        attempts = {point.id: attempt for point in points if (attempt := folder.set_aside(point.id))}

        news = [f"{counted(len(points), 'point')} to run"] + [
            f"{len(queued)} already in {backend.name}"
        ] * bool(queued)
        if (failed := sum(row["status"] in _FAILED for row in rows.values())) and not args.retry_failed:
            news.append(f"{failed} that went wrong, which --retry-failed would run again")
        console.print(f"Resuming: {'; '.join(news)}", style="bold", soft_wrap=True)
        try:
            return execute(console, folder, launch)
        except Refused:
            for point, attempt in attempts.items():
                folder.put_back(point, attempt)
            Merge(folder).write()
            raise
