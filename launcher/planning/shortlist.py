"""`forecast=DIR best=K`: of a planned sweep, only the layouts that a forecast gives a chance will run."""

import shlex
from collections import defaultdict
from dataclasses import dataclass, replace

from launcher.config.schema import LAUNCHERS
from results import units
from results.columns import Row
from results.forecast import real_sweep
from results.forecast.notes import corrections
from results.keys import as_text, flatten, is_layout
from results.ranking import warnings
from results.ranking.matching import Matching
from results.ranking.ranker import KINDS, TOO_LARGE, Ranker, kind, latency
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.identity import task_of
from results.store.records import Plan, Point
from results.store.traits import Match
from results.tables.merge import Merge
from results.tables.rows import number
from workloads.registry import config_of
from workloads.spec import BadInput


@dataclass(frozen=True)
class Shortlist:
    plan: Plan  # every point, with those left out as skipped
    left_out: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, order=True)
class _Place:
    """A layout's place among those that fit, of one work on one number of ranks."""

    place: int
    of: int
    latency_s: float
    contends: bool  # it could still win, or is the fastest with its kind of traffic


def shortlist(plan: Plan, folder: str, best: int) -> Shortlist:
    """Mark as skipped the points that a forecast does not put among the best.

    Those are the first `best`, any other that could still win, and the fastest with each kind of traffic, in
    case the link is not as the forecast took it. A forecast of several links or memory sizes has an order for
    each, and the best of every one are kept.
    """
    forecast = _open(folder)
    asked = [point for point in plan.points if not (point.skipped or point.added)]
    matching = real_sweep.match(asked, forecast)
    if not (matches := matching.nearest()):
        keys = ", ".join(matching.obstacles())
        raise BadInput(f"forecast={folder} has no point of this sweep: they differ in {keys}")
    rows = {point.id: [forecast.rows[theirs] for theirs in matches.get(point.id, [])] for point in asked}
    if not (places := _places(plan, forecast, matches)):
        nearest = _why_unplaced([row for found in rows.values() for row in found])
        raise BadInput(f"forecast={folder} leaves no layout of this sweep to run; at best, {nearest}")

    first = {point for point, found in places.items() if found.place <= best}
    further = [point for point, found in places.items() if found.contends and point not in first]
    kept = {*first, *further}
    kept |= {one for p in asked if p.id in kept for one in (p.baseline, p.reference) if one}
    reasons = {
        point.id: _why_left_out(point, places.get(point.id), rows.get(point.id, []), best)
        for point in plan.points
        if not point.skipped and point.id not in kept
    }
    notes = [
        f"the forecast leaves out {units.counted(len(reasons), 'point')} (best={best}); results.csv says why"
    ]
    notes = (notes if reasons else []) + _provenance(folder, asked, forecast, matching, matches)
    if further:
        notes.append(
            f"beyond best={best}, these could still win or are the fastest with their kind of traffic: "
            + units.listed(further, 3)
        )
    if unknown := [p.id for p in asked if p.id in reasons and not any(map(_is_judged, rows[p.id]))]:
        notes.append(f"left out for want of a forecast: {units.listed(unknown, 3)}")
    if any(
        len({task_of(forecast.points[p], forecast.points) for p in found}) > 1 for found in matches.values()
    ):
        notes.append(
            f"some layouts have several forecasts, as for several links; the best {best} of each will run"
        )
    points = [replace(point, skipped=reasons.get(point.id, point.skipped)) for point in plan.points]
    return Shortlist(replace(plan, points=points), frozenset(reasons), tuple(notes))


def _open(folder: str) -> Merge:
    try:
        forecast = Merge(SweepFolder(folder))
    except FolderError as error:
        raise BadInput(f"forecast={folder}: {error}") from None
    if not forecast.folder.plan.forecast:
        raise BadInput(f"forecast={folder} is a real sweep; make a forecast with launcher=forecast")
    if left := real_sweep.unfinished(forecast):
        raise BadInput(
            f"forecast={folder} is not finished, with {units.counted(left, 'point')} to go; "
            f"wait for it, or run: shardsweep resume {shlex.quote(folder)}"
        )
    return forecast


def _provenance(
    folder: str, asked: list[Point], forecast: Merge, matching: Matching, matches: dict[str, list[str]]
) -> list[str]:
    """What the forecast assumed. One made on a login node's CPU says nothing of the order on GPUs."""
    pairs = [(ours, theirs) for ours, found in matches.items() for theirs in found]
    rows = [forecast.rows[theirs] for _, theirs in pairs]
    devices, links = (
        sorted({str(row[key]) for row in rows if row.get(key)}) for key in ("device", "forecast_link")
    )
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
    """The best place of each point that is forecast to fit."""
    points = {point.id: point for point in plan.points}
    fields: dict[tuple[str, int, str], list[tuple[Row, str]]] = defaultdict(list)
    for ours, forecasts in matches.items():
        for theirs in forecasts:
            if kind(row := forecast.rows[theirs]) in KINDS:
                scenario = task_of(forecast.points[theirs], forecast.points)
                fields[_field(points[ours], points), points[ours].n_gpus, scenario].append((row, ours))

    found: dict[str, list[_Place]] = defaultdict(list)
    for field in fields.values():
        field.sort(key=lambda entry: (Ranker().order(entry[0]), entry[1]))
        rows, layouts = [row for row, _ in field], [_layout(points[point]) for _, point in field]
        order = {layout: n for n, layout in enumerate(dict.fromkeys(layouts), 1)}
        leaders = {row["forecast_traffic"]: row for row in reversed(rows) if row.get("forecast_traffic")}
        ranged = [row for row in Ranker().could_win(rows) if row.get("forecast_latency_low_s") is not None]
        contenders = {row["point"] for row in (*ranged, *leaders.values())}
        for (row, point), layout in zip(field, layouts, strict=True):
            found[point].append(_Place(order[layout], len(order), latency(row), row["point"] in contenders))
    return {
        point: replace(min(places), contends=any(place.contends for place in places))
        for point, places in found.items()
    }


def _field(point: Point, points: dict[str, Point]) -> str:
    """A key for the points whose layouts vie for the same places. Fewer steps would take them all."""
    flat = flatten(point.config)
    settings = {k: v for k, v in flat.items() if point.key(k).affects_forecast and not is_layout(k)}
    return repr([task_of(point, points), sorted(settings.items())])


def _layout(point: Point) -> str:
    """A key for a point's layout.

    Equal for points that differ only in their settings, and so share a place.
    """
    keys = {name: point.key(name) for name in flatten(point.config)}
    free = {
        n
        for n, key in keys.items()
        if key.competes and not key.affects_forecast and key.match != Match.ALWAYS
    }
    return repr(sorted(item for item in as_text(point.config).items() if item[0] not in free))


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
    """Why a point has no place. From the forecast that came closest to fitting."""
    if not rows:
        return "not in the forecast"
    if not (too_large := [row for row in rows if kind(row) == TOO_LARGE]):
        return f"its forecast ended as {kind(rows[0])}" + (
            f": {rows[0]['reason']}" if rows[0]["reason"] else ""
        )
    if not (sized := [row for row in too_large if row.get("forecast_peak_memory_bytes")]):
        return "forecast not to fit: it ran out of memory"
    row = min(
        sized, key=lambda row: number(row, "forecast_peak_memory_bytes") - number(row, "forecast_card_bytes")
    )
    peak, capacity = units.size(row["forecast_peak_memory_bytes"]), units.size(row.get("forecast_card_bytes"))
    return f"forecast not to fit: {peak} and headroom on a GPU of {capacity}"
