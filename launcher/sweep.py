"""A sweep from start to end: plan it, show the plan, run it, show the table."""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from rich.console import Console

from launcher.backends.base import Refused, backend_of
from launcher.config import secrets
from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.config.schema import LAUNCHERS
from launcher.execution import execute, prepare
from launcher.monitor import locking
from launcher.monitor.progress import Monitor
from launcher.planning import timeouts, unused, user_code
from launcher.planning.plan import make_plan
from launcher.planning.shortlist import Shortlist, shortlist
from results.display import terminal
from results.forecast.real_sweep import BEST
from results.store.folder import SweepFolder
from results.store.records import Point
from results.units import counted
from workloads.registry import config_of
from workloads.spec import BadInput

_PLAN_ROWS = 100


def sweep(
    console: Console,
    composer: Composer,
    lines: Sequence[str],
    multirun: bool,
    argv: Sequence[str],
    on_folder: Callable[[SweepFolder], object] = lambda folder: None,
) -> int:
    """Plan and run a sweep, and return the exit status. `on_folder` is told its folder once that is made."""
    request = read_request(composer, lines, multirun)
    plan = make_plan(composer, request, argv)
    notes = request.notes + unused.notes(request, plan.points, composer.interpolations)
    if request.settings.dry_run or LAUNCHERS[config_of(plan.points[0]).launcher.name].QUEUES:
        plan, doubts = user_code.checked(plan)
        notes += doubts
    plan = secrets.take_from_plan(plan)
    if all(point.skipped for point in plan.points):
        reasons = list(dict.fromkeys(str(point.skipped) for point in plan.points))
        raise BadInput("no point can run: " + "\n  ".join(["", *reasons] if len(reasons) > 1 else reasons))
    chosen = Shortlist(plan)
    if request.settings.forecast is not None:
        chosen = shortlist(plan, request.settings.forecast, request.settings.best or BEST)
    plan = chosen.plan
    runnable = [point for point in plan.points if not point.skipped]
    out, backend = request.settings.out, backend_of(runnable)
    _require_one_value(runnable)
    detach = config_of(runnable[0]).launcher.get("detach", False)
    backend.check(SweepFolder(out or "sweeps"), detach)
    if request.settings.dry_run:
        launch = backend.preview(runnable, plan.isolate)
    else:
        launch = prepare(runnable, plan.isolate, detach)
    folder = SweepFolder.create(out or _new_folder(), plan)
    on_folder(folder)

    _print_plan(console, chosen, len(launch.jobs))
    for note in (*notes, *chosen.notes, *timeouts.warnings(runnable)):
        console.print(f"note: {folder.secrets.censor(note, lines)}", style="yellow", soft_wrap=True)
    console.print()
    if request.settings.dry_run:
        with Monitor(folder, console, bar=False) as monitor:
            launch.start(monitor, launch.jobs)
        console.print(f"Dry run: nothing was started.\nResults: {folder.results_csv}", soft_wrap=True)
        return 0
    try:
        with locking.lock(folder):
            return execute(console, folder, launch)
    except Refused:
        folder.discard()  # so that the corrected command can have the same `out`
        raise


def _require_one_value(points: list[Point]) -> None:
    sites = [config_of(point).launcher for point in points]
    for key in LAUNCHERS[sites[0].name].WHOLE_SWEEP:
        if len({site.get(key) for site in sites}) > 1:
            raise BadInput(f"launcher.{key} belongs to the whole sweep, and takes one value")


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


def _print_plan(console: Console, chosen: Shortlist, n_jobs: int) -> None:
    """What a forecast leaves out is counted, not listed."""
    plan = chosen.plan
    shown = [point for point in plan.points if point.id not in chosen.left_out]
    skipped = [point for point in plan.points if point.skipped]
    added = sum(point.added for point in plan.points)
    summary = f"Plan: {counted(len(plan.points), 'point')} in {counted(n_jobs, 'job')}"
    summary += f", {counted(added, 'baseline')} added" if added else ""
    console.print(summary + (f", {len(skipped)} skipped" if skipped else ""), style="bold")
    terminal.print_table(console, [_plan_row(point, plan.swept) for point in shown[:_PLAN_ROWS]])
    if len(shown) > _PLAN_ROWS:
        console.print(f"… and {len(shown) - _PLAN_ROWS} more, which results.csv lists")
    for point in [point for point in shown if point.skipped][:_PLAN_ROWS]:
        console.print(f"{point.id}: {point.skipped}", soft_wrap=True)


def _plan_row(point: Point, swept: Sequence[str]) -> dict[str, str]:
    note = "skipped" if point.skipped else "baseline" if point.baseline == point.id else ""
    return {
        "point": point.id,
        "ranks": str(point.n_gpus),
        **{key: terminal.label(point.labels.get(key)) for key in swept},
        "note": note + (" (added)" if point.added else "") or ("" if point.exact else "approximate"),
    }
