"""A sweep from start to end: plan it, show the plan, run it, show the table."""

from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from rich.console import Console

from launcher import jobs, local
from launcher.compose import Composer
from launcher.follow import Follower
from launcher.grids import read_request
from launcher.plan import make_plan
from results import terminal
from results.folder import SweepFolder
from results.merge import Merge
from results.records import Plan, Point
from workloads.registry import spec_for
from workloads.spec import BadInput

_PLAN_ROWS = 100


def sweep(
    console: Console, composer: Composer, lines: Sequence[str], multirun: bool, argv: Sequence[str]
) -> int:
    request = read_request(composer, lines, multirun)
    plan = make_plan(composer, request, argv)
    runnable = [point for point in plan.points if not point.skipped]
    if not runnable:
        reasons = list(dict.fromkeys(str(point.skipped) for point in plan.points))
        raise BadInput("no point can run: " + "\n  ".join(["", *reasons] if len(reasons) > 1 else reasons))
    if not request.settings.dry_run:
        local.check_machine(runnable)
        for point in runnable:
            spec_for(point.config["workload"]["name"]).fetch(point.config)
    folder = SweepFolder.create(request.settings.out or _new_folder(), plan)

    grouped = jobs.group(runnable, plan.isolate)
    _print_plan(console, plan, len(grouped))
    for note in request.notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)
    console.print()
    if request.settings.dry_run:
        Merge(folder).write()
        console.print(f"Dry run: nothing was started.\nResults: {folder.results_csv}", soft_wrap=True)
        return 0

    follower = Follower(folder, console)
    try:
        with follower:
            local.run(follower, grouped)
    finally:
        console.print()
        terminal.print_results(console, follower.merge)
    return exit_status(follower.merge)


def exit_status(merge: Merge) -> int:
    return 0 if all(row["status"] in ("ok", "skipped", "oom") for row in merge.rows.values()) else 1


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count():
        path = Path("sweeps", stamp + (f"_{attempt}" if attempt else ""))
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise BadInput(f"{path} cannot be made ({error.strerror}); name a folder with out=") from None
        break
    return path


def _print_plan(console: Console, plan: Plan, n_jobs: int) -> None:
    skipped = [point for point in plan.points if point.skipped]
    added = sum(point.added for point in plan.points)
    summary = f"Plan: {_counted(len(plan.points), 'point')} in {_counted(n_jobs, 'job')}"
    summary += f", {_counted(added, 'baseline')} added" if added else ""
    console.print(summary + (f", {len(skipped)} skipped" if skipped else ""), style="bold")
    terminal.print_table(console, [_plan_row(point, plan.swept) for point in plan.points[:_PLAN_ROWS]])
    if len(plan.points) > _PLAN_ROWS:
        console.print(f"… and {len(plan.points) - _PLAN_ROWS} more, which results.csv lists")
    for point in skipped[:_PLAN_ROWS]:
        console.print(f"{point.id}: {point.skipped}", soft_wrap=True)


def _plan_row(point: Point, swept: Sequence[str]) -> dict[str, str]:
    note = "skipped" if point.skipped else "baseline" if point.baseline == point.id else ""
    return {
        "point": point.id,
        "ranks": str(point.n_gpus),
        **{key: terminal.label(point.labels.get(key)) for key in swept},
        "note": note + (" (added)" if point.added else "") or ("" if point.exact else "approximate"),
    }


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
