"""This module implements `forecast=DIR best=K`: it skips the layouts that a forecast gives no chance."""

import shlex
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain

from launcher.config.schema import LAUNCHERS
from results import units
from results.columns import Row
from results.forecast import real_sweep
from results.forecast.notes import corrections
from results.keys import as_text, is_layout
from results.ranking import warnings
from results.ranking.matching import Matching
from results.ranking.ranker import KINDS, TOO_LARGE, Ranker, kind, latency
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.identity import match_key, task_of
from results.store.records import Plan, Point
from results.tables.merge import Merge
from results.tables.rows import number
from workloads.registry import config_of
from workloads.spec import BadInput


@dataclass(frozen=True)
class Shortlist:
    """A Shortlist is a plan in which the points that a forecast leaves out are skipped."""

    plan: Plan
    left_out: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, order=True)
class _Place:
    """A _Place is a layout's rank among the layouts that fit, for one task on one number of GPUs."""

    place: int
    of: int
    latency_s: float
    contends: bool  # it could still win, or is the fastest with its kind of traffic


def shortlist(plan: Plan, folder: str, best: int) -> Shortlist:
    """Mark as skipped the points that a forecast does not put among the best.

    The best are the first `best`, any other that could still win, and the fastest with each kind of traffic,
    in case the real link differs from the forecast's. A forecast of several links or memory sizes ranks the
    layouts once for each, and the best of every ranking are kept.
    """
    forecast = _open(folder)
    asked = [point for point in plan.points if not (point.skipped or point.added)]
    matching = real_sweep.match(asked, forecast)
    matches = matching.nearest()
    if not matches:
        keys = ", ".join(matching.obstacles())
        raise BadInput(f"forecast={folder} has no point of this sweep: they differ in {keys}")
    rows = {point.id: [forecast.rows[theirs] for theirs in matches.get(point.id, [])] for point in asked}
    places = _places(plan, forecast, matches)
    if not places:
        nearest = _why_unplaced(list(chain.from_iterable(rows.values())))
        raise BadInput(f"forecast={folder} leaves no layout of this sweep to run; at best, {nearest}")

    first = {point for point, found in places.items() if found.place <= best}
    further = [point for point, found in places.items() if found.contends and point not in first]
    kept = {*first, *further}
    for point in [point for point in asked if point.id in kept]:
        kept.update(filter(None, [point.baseline, point.reference]))
    reasons = {
        point.id: _why_left_out(point, places.get(point.id), rows.get(point.id, []), best)
        for point in plan.points
        if not point.skipped and point.id not in kept
    }
    notes = []
    if reasons:
        left_out = units.counted(len(reasons), "point")
        notes.append(f"the forecast leaves out {left_out} (best={best}); results.csv says why")
    notes += _assumptions(folder, asked, forecast, matching, matches)
    if further:
        notes.append(
            f"beyond best={best}, these could still win or are the fastest with their kind of traffic: "
            + units.listed(further, 3)
        )
    unknown = [
        point.id for point in asked if point.id in reasons and not any(map(_is_judged, rows[point.id]))
    ]
    if unknown:
        notes.append(f"left out because they have no forecast: {units.listed(unknown, 3)}")
    if any(len(_scenarios(forecast, found)) > 1 for found in matches.values()):
        notes.append(f"some layouts have a forecast for each link or card; the best {best} of each will run")
    points = [replace(point, skipped=reasons.get(point.id, point.skipped)) for point in plan.points]
    return Shortlist(replace(plan, points=points), frozenset(reasons), tuple(notes))


def _scenarios(forecast: Merge, point_ids: list[str]) -> set[str]:
    """Return a key for each link or memory size that these points of a forecast assume."""
    return {task_of(forecast.points[point_id], forecast.points) for point_id in point_ids}


def _open(folder: str) -> Merge:
    """Return the rows of a finished forecast, or raise `BadInput` if the folder is not one."""
    try:
        forecast = Merge(SweepFolder(folder))
    except FolderError as error:
        raise BadInput(f"forecast={folder}: {error}") from None
    if not forecast.folder.plan.forecast:
        raise BadInput(f"forecast={folder} is a real sweep; make a forecast with launcher=forecast")
    left = real_sweep.unfinished(forecast)
    if left:
        raise BadInput(
            f"forecast={folder} is not finished, with {units.counted(left, 'point')} to go; "
            f"wait for it, or run: shardsweep resume {shlex.quote(folder)}"
        )
    return forecast


def _assumptions(
    folder: str, asked: list[Point], forecast: Merge, matching: Matching, matches: dict[str, list[str]]
) -> list[str]:
    """Return notes on what the forecast assumed. Raise `BadInput` if a CPU's forecast is used for GPUs."""
    pairs = []
    for ours, found in matches.items():
        pairs += [(ours, theirs) for theirs in found]
    rows = [forecast.rows[theirs] for _, theirs in pairs]
    devices = sorted({str(row["device"]) for row in rows if row.get("device")})
    links = sorted({str(row["forecast_link"]) for row in rows if row.get("forecast_link")})
    if any(name.startswith("cpu") for name in devices) and any(map(_wants_gpus, asked)):
        raise BadInput(
            f"forecast={folder} was made on a CPU, and this sweep asks for GPUs; forecast on one of them"
        )
    notes = [
        f"the forecast was made on {', '.join(devices)}" + (f", for {', '.join(links)}" if links else "")
    ]
    notes += corrections(rows) + warnings.of_table(rows, 3)
    apart = matching.notable(pairs)
    return notes + [
        f"{key} is {ours} here, but {theirs} in the forecast" for key, (ours, theirs) in apart.items()
    ]


def _wants_gpus(point: Point) -> bool:
    config = config_of(point)
    return LAUNCHERS[config.launcher.name].wants_gpus(config)


def _places(plan: Plan, forecast: Merge, matches: dict[str, list[str]]) -> dict[str, _Place]:
    """Return the best place of each point that is forecast to fit."""
    points = {point.id: point for point in plan.points}
    contests: dict[tuple[object, ...], list[tuple[Row, str]]] = defaultdict(list)
    for ours, forecasts in matches.items():
        contest = _contest_key(points[ours], points)
        for theirs in forecasts:
            row = forecast.rows[theirs]
            if kind(row) in KINDS:
                scenario = task_of(forecast.points[theirs], forecast.points)
                contests[contest, scenario].append((row, ours))

    found: dict[str, list[_Place]] = defaultdict(list)
    for entries in contests.values():
        entries.sort(key=lambda entry: (Ranker().order(entry[0]), entry[1]))
        rows = [row for row, _ in entries]
        # Points that match the same forecasts differ only in keys that it cannot see, so they share a place.
        layouts = list(dict.fromkeys(tuple(matches[point]) for _, point in entries))
        leaders = {row["forecast_traffic"]: row for row in reversed(rows) if row.get("forecast_traffic")}
        ranged = [row for row in Ranker().could_win(rows) if row.get("forecast_latency_low_s") is not None]
        contenders = {row["point"] for row in (*ranged, *leaders.values())}
        for row, point in entries:
            place = layouts.index(tuple(matches[point])) + 1
            found[point].append(_Place(place, len(layouts), latency(row), row["point"] in contenders))
    return {
        point: replace(min(places), contends=any(place.contends for place in places))
        for point, places in found.items()
    }


def _contest_key(point: Point, points: dict[str, Point]) -> tuple[object, ...]:
    """Return a key that is equal for points that compete for the same places.

    They must match in all but their layout, or a lossy method such as fewer steps would take every place.
    """
    config = as_text(point.config)
    names = sorted(name for name in config if point.key(name).affects_forecast and not is_layout(name))
    return task_of(point, points), point.n_gpus, match_key(config, names)


def _is_judged(row: Row) -> bool:
    return kind(row) in (*KINDS, TOO_LARGE)


def _why_left_out(point: Point, found: _Place | None, rows: list[Row], best: int) -> str:
    if point.added:
        return "the forecast leaves out every point that needs this baseline"
    if found is None:
        return _why_unplaced(rows)
    seconds = units.seconds(found.latency_s)
    return f"forecast at {seconds}, place {found.place} of the {found.of} that fit; best={best}"


def _why_unplaced(rows: list[Row]) -> str:
    """Return why a point has no place, going by the forecast that came closest to fitting."""
    if not rows:
        return "not in the forecast"
    too_large = [row for row in rows if kind(row) == TOO_LARGE]
    if not too_large:
        reason = f": {rows[0]['reason']}" if rows[0]["reason"] else ""
        return f"its forecast ended as {kind(rows[0])}{reason}"
    sized = [row for row in too_large if row.get("forecast_peak_memory_bytes")]
    if not sized:
        return "forecast not to fit: it ran out of memory"
    row = min(
        sized, key=lambda row: number(row, "forecast_peak_memory_bytes") - number(row, "forecast_card_bytes")
    )
    peak, capacity = units.size(row["forecast_peak_memory_bytes"]), units.size(row.get("forecast_card_bytes"))
    return f"forecast not to fit: {peak} and headroom on a GPU of {capacity}"
