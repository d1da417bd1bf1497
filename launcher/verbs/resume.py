"""Runs the points that have no final result, from the stored plan, and follows jobs that are still queued."""

import argparse

from launcher.backends.slurm import batch, queue
from launcher.execution import drive, prepare
from launcher.monitor import locking
from launcher.slurm import client
from results.display import terminal
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput

_NOT_RUN = ("pending", "running", "cancelled")
_FAILED = ("failed", "timeout", "oom", "wrong")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("--retry-failed", action="store_true", help=f"also run: {', '.join(_FAILED)}")
    parser.add_argument("--detach", action="store_true", help="return once Slurm has the jobs")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    plan = folder.plan
    if plan.points[0].config["launcher"]["name"] == "slurm":
        batch.check_path(str(folder.path))
    elif args.detach:
        raise BadInput("--detach needs a sweep on Slurm; local ranks end with their launcher")
    with locking.lock(folder):
        locking.settle_attached(folder)
        try:
            queued = {
                point.id for task in queue.settle(folder, queue.submitted(folder)) for point in task.points
            }
        except client.SlurmError as error:
            raise BadInput(f"the sweep may still have jobs, and Slurm cannot be asked: {error}") from None
        rows = Merge(folder).rows
        wanted = _NOT_RUN + (_FAILED if args.retry_failed else ())
        points = [p for p in plan.points if rows[p.id]["status"] in wanted and p.id not in queued]
        launch = prepare(points, plan.isolate, args.detach, folder)
        attempts = {point.id: attempt for point in points if (attempt := folder.set_aside(point.id))}

        news = [f"{counted(len(points), 'point')} to run"] + [f"{len(queued)} already in Slurm"] * bool(
            queued
        )
        if (failed := sum(row["status"] in _FAILED for row in rows.values())) and not args.retry_failed:
            news.append(f"{failed} that went wrong, which --retry-failed would run again")
        console.print(f"Resuming: {'; '.join(news)}", style="bold", soft_wrap=True)
        try:
            return drive(console, folder, launch)
        except batch.Refused:
            for point, attempt in attempts.items():
                folder.put_back(point, attempt)
            Merge(folder).write()
            raise
