"""Run the points that have no result yet, and follow the jobs that are still queued."""

import argparse
from collections.abc import Sequence

from launcher.backends.base import backend_of
from launcher.outcome import run_and_show
from launcher.planning.stored import checked_plan, named_point
from launcher.run import claim, prepare
from results.display import terminal
from results.store.folder import SweepFolder
from results.store.records import Plan
from results.store.state import NO_RESULT, WENT_WRONG
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument(
        "--retry-failed", action="store_true", help="also run the failed, timeout, oom and wrong points again"
    )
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
        went_wrong = {point for point, row in rows.items() if row["status"] in WENT_WRONG}
        wanted = again | {point for point, row in rows.items() if row["status"] in NO_RESULT}
        if args.retry_failed:
            wanted |= went_wrong
        wanted -= queued
        points = [point for point in folder.plan.points if point.id in wanted]
        launch = prepare(points, folder.plan.isolate, args.detach, folder)

        sentences = [f"Resuming the sweep, with {counted(len(points), 'point')} to run."]
        if queued:
            sentences.append(f"{backend.name} already has {counted(len(queued), 'point')}.")
        if left_out := went_wrong - wanted:
            sentences.append(
                f"Add --retry-failed to rerun the {counted(len(left_out), 'point')} that went wrong."
            )
        terminal.print_wrapped(console, " ".join(sentences), style="bold")
        return run_and_show(console, folder, points, launch, keep=again)


def _require_runnable(names: Sequence[str], plan: Plan) -> None:
    """Raise `BadInput` if a point that `--retry` names does not exist, or is skipped."""
    for name in names:
        if skipped := named_point(plan, name, "--retry").skipped:
            raise BadInput(f"--retry {name}: that point is skipped: {skipped}")
