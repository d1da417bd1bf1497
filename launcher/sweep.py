"""This module carries out a sweep's command: it plans the sweep, shows the plan, and runs it."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from rich.console import Console

from launcher.backends.base import Refused, backend_of
from launcher.config import secrets
from launcher.config.compose import Composer
from launcher.config.grids import Request, read_request
from launcher.config.schema import LAUNCHERS
from launcher.growing.append import grow
from launcher.monitor.progress import Monitor
from launcher.monitor.terminal import Terminal
from launcher.outcome import print_notes, run_and_show
from launcher.planning import durations, host_memory, unused, user_code
from launcher.planning.plan import make_plan
from launcher.planning.shortlist import Shortlist, shortlist
from launcher.planning.stored import checked_plan
from launcher.run import claim, prepare
from results.display import terminal
from results.forecast.real_sweep import BEST
from results.store.files import DISK_FULL
from results.store.folder import SweepFolder
from results.store.records import Plan, Point
from results.store.secrets import Secrets
from results.store.state import NO_RESULT, read_state
from results.tables.merge import Merge
from results.units import counted, label, listed
from workloads.registry import config_of
from workloads.spec import BadInput

_PLAN_ROWS = 20
_TRANSLATIONS_SHOWN = 40


def sweep(
    console: Console,
    composer: Composer,
    lines: Sequence[str],
    multirun: bool,
    argv: Sequence[str],
    on_folder: Callable[[SweepFolder], object] = lambda folder: None,
    first_notes: Sequence[str] = (),
) -> int:
    """Plan and run a sweep, and return the exit status. `on_folder` gets the folder once that exists."""
    request = read_request(composer, lines, multirun)
    if request.settings.append and not request.settings.out:
        raise BadInput("append=true needs the sweep to add to: out=DIR")
    plan = make_plan(composer, request, argv)
    notes = [*first_notes, *request.notes]
    notes += unused.notes(request, plan.points, composer.interpolations)
    notes += user_code.require_packages(plan)
    has_measures = any(point.config.get("quality") for point in plan.points)
    if request.settings.dry_run or has_measures or LAUNCHERS[config_of(plan.points[0]).launcher.name].QUEUES:
        plan, warnings = user_code.checked(plan)
        notes += warnings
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
    notes = [Secrets(os.environ).censor(note, lines) for note in (*notes, *chosen.notes)]
    translations = [Secrets(os.environ).censor(line, lines) for line in composer.translations]
    if request.settings.append and SweepFolder(str(out)).plan_file.exists():
        folder = SweepFolder(str(out))
        on_folder(folder)
        with ExitStack() as stack:
            queued = set() if request.settings.dry_run else stack.enter_context(claim(folder))
            return _append(console, folder, request, chosen, translations, notes, detach, queued)
    if request.settings.dry_run:
        launch = backend.preview(runnable, plan.isolate)
        notes += backend.warnings(runnable)
    else:
        launch = prepare(runnable, plan.isolate, detach)
    folder = SweepFolder.create(out or _new_folder(), plan, made=not out)
    on_folder(folder)

    _print_plan(console, chosen, len(launch.jobs))
    _print_under_plan(console, runnable, translations, notes, request.settings.dry_run)
    with _discarded_if_nothing_starts(folder):
        if not request.settings.dry_run:
            return run_and_show(console, folder, runnable, launch)
        with Monitor(folder, Terminal(console, bar=False)) as monitor:
            launch.start(monitor, launch.jobs)
    console.print("Dry run: nothing was started.")
    terminal.print_files(console, folder)
    return 0


@contextmanager
def _discarded_if_nothing_starts(folder: SweepFolder) -> Iterator[None]:
    """Remove a new sweep that sbatch or a full disk has refused, so that `out` can be used again."""
    try:
        yield
    except Refused:
        folder.discard()
        raise
    except OSError as error:
        if error.errno in DISK_FULL:
            submitted = any(job.cluster for job in folder.jobs())
            if not (submitted or any(folder.started(point.id) for point in folder.plan.points)):
                folder.discard()
        raise


def _append(
    console: Console,
    folder: SweepFolder,
    request: Request,
    asked: Shortlist,
    translations: list[str],
    notes: list[str],
    detach: bool,
    queued: set[str],
) -> int:
    """Add the points that the folder lacks, and run all that were asked for and have no result."""
    stored = checked_plan(folder)
    dry_run = request.settings.dry_run
    grown = grow(stored, asked.plan, request)
    new = grown.plan.points[len(stored.points) :]
    wanted = set(grown.ids.values()) - queued
    points = [point for point in grown.plan.points if point.id in wanted]
    points = [point for point in points if read_state(folder, point).status in NO_RESULT]
    isolate = stored.isolate or asked.plan.isolate
    if dry_run:
        launch = backend_of(stored.points).preview(points, isolate)
    else:
        folder.plan = grown.plan
        folder.secrets.values |= Secrets(os.environ).values  # the stored plan may hold other values
        launch = prepare(points, isolate, detach, folder)

    news = f"Appending {counted(len(new), 'point')} to the sweep's {len(stored.points)}; {len(points)} to run"
    console.print(news, style="bold")
    if new:
        left_out = frozenset(grown.ids[point] for point in asked.left_out)
        _print_plan(console, Shortlist(replace(grown.plan, points=new), left_out), len(launch.jobs))
    _print_under_plan(console, points, translations, [*notes, *grown.notes], dry_run)
    if dry_run:
        console.print("Dry run: nothing was added or started.")
        return 0
    try:
        with folder.growing(grown.plan, undo_on=Refused) if new else nullcontext():
            return run_and_show(console, folder, points, launch)
    except Refused:
        Merge(folder).write()
        raise


def _print_under_plan(
    console: Console, to_run: Sequence[Point], translations: list[str], notes: list[str], dry_run: bool
) -> None:
    """Print what Hydra's keys were translated to, the notes, and for a dry run the estimated cost."""
    if translations:
        console.print("Translated from Hydra's submitit launcher:", style="bold")
        for line in translations[:_TRANSLATIONS_SHOWN]:
            console.print(f"  {line}", soft_wrap=True)
    print_notes(console, [*notes, *durations.timeout_warnings(to_run), *host_memory.notes(to_run)])
    if dry_run:
        terminal.print_lines(console, durations.cost_estimate(to_run))
    console.print()


def _require_one_value(points: list[Point]) -> None:
    """Raise `BadInput` if the points differ in a key of the launcher that applies to the whole sweep."""
    launchers = [point.config["launcher"] for point in points]
    for key in LAUNCHERS[points[0].launcher].WHOLE_SWEEP:
        if len({launcher.get(key) for launcher in launchers}) > 1:
            raise BadInput(f"launcher.{key} belongs to the whole sweep, and takes one value")


def _new_folder() -> Path:
    """Make and return a folder in `sweeps/` that is named after the current time."""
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
    """Print the size of the plan and its first points. Those that a forecast leaves out are only counted."""
    plan = chosen.plan
    shown = [point for point in plan.points if point.id not in chosen.left_out]
    skipped = [point for point in plan.points if point.skipped]
    roles = _roles(plan)
    added = Counter(roles[point.id] for point in plan.points if point.added)
    summary = f"Plan: {counted(len(plan.points), 'point')} in {counted(n_jobs, 'job')}"
    summary += "".join(f", {counted(count, role)} added" for role, count in added.items())
    console.print(summary + (f", {len(skipped)} skipped" if skipped else ""), style="bold")
    terminal.print_table(
        console, [_plan_row(point, plan.swept, roles.get(point.id, "")) for point in shown[:_PLAN_ROWS]]
    )
    if len(shown) > _PLAN_ROWS:
        console.print(f"… and {len(shown) - _PLAN_ROWS} more, which summary.csv lists")
    skipped_for = defaultdict(list)
    for point in shown:
        if point.skipped:
            skipped_for[point.skipped].append(point.id)
    for reason, ids in list(skipped_for.items())[:_PLAN_ROWS]:
        console.print(f"{listed(ids, 3)}: {reason}", soft_wrap=True)


def _roles(plan: Plan) -> dict[str, str]:
    """Return "baseline" or "reference" by point id. A point that is both to the same rows is a baseline."""
    roles = {point.id: "baseline" for point in plan.points if point.baseline == point.id or point.added}
    for point in plan.points:
        if point.reference and point.reference != point.baseline:
            roles[point.reference] = "reference"
    return roles


def _plan_row(point: Point, swept: Sequence[str], role: str) -> dict[str, str]:
    note = "skipped" if point.skipped else role
    if point.added:
        note += " (added)"
    lossy = "lossy" if not point.skipped and point.loses_quality else ""
    return {
        "point": point.id,
        "ranks": str(point.n_gpus),
        **{key: label(point.labels.get(key)) for key in swept},
        "note": ", ".join(filter(None, [note, lossy])),
    }
