"""Runs the points that have no final result, from the stored plan, and follows jobs that are still queued."""

import argparse
from collections.abc import Sequence

from launcher.backends.base import backend_of
from launcher.outcome import run_and_show
from launcher.planning.stored import checked_plan, named_point
from launcher.run import claim, prepare
from results.display import terminal
from results.store.folder import SweepFolder
from results.store.records import Plan, Status
from results.store.state import NO_RESULT
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput

_FAILED = (Status.FAILED, Status.TIMEOUT, Status.OOM, Status.WRONG)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("--retry-failed", action="store_true", help=f"also run: {', '.join(_FAILED)}")
    parser.add_argument(
        "--retry", action="extend", nargs="+", default=[], metavar="POINT", help="also run these points again"
    )
    parser.add_argument("--retry-noisy", action="store_true", help="also run the noisy points again")
    parser.add_argument("--detach", action="store_true", help="return once Slurm has the jobs")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    backend = backend_of(checked_plan(folder).points)
    _require_runnable(args.retry, folder.plan)
    backend.check(folder, args.detach)
    with claim(folder) as queued:
        rows = Merge(folder, latest=True).rows
        again = set(args.retry)
        if args.retry_noisy:
            again |= {point for point, row in Merge(folder).rows.items() if row.get("noisy")}
        wanted = NO_RESULT + (_FAILED if args.retry_failed else ())
        points = [p for p in folder.plan.points if rows[p.id]["status"] in wanted or p.id in again]
        points = [point for point in points if point.id not in queued]
        launch = prepare(points, folder.plan.isolate, args.detach, folder)

        news = [f"{counted(len(points), 'point')} to run"]
        news += [f"{len(queued)} already in {backend.name}"] * bool(queued)
        failed = sum(row["status"] in _FAILED and point not in again for point, row in rows.items())
        if failed and not args.retry_failed:
            news.append(f"{failed} that went wrong, which --retry-failed would run again")
        console.print(f"Resuming: {'; '.join(news)}", style="bold", soft_wrap=True)
        return run_and_show(console, folder, points, launch, keep=again)


def _require_runnable(names: Sequence[str], plan: Plan) -> None:
    for name in names:
        if skipped := named_point(plan, name, "--retry").skipped:
            raise BadInput(f"--retry {name}: that point is skipped: {skipped}")
