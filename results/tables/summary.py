"""This module chooses the few columns of summary.csv: what varied, and the figures that a person compares."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from results.columns import (
    COLUMNS,
    LATENCY,
    REFERENCE_SPEEDUP,
    SPEEDUP,
    TAG_PREFIX,
    Cell,
    Column,
    Row,
    Summary,
    is_reserved,
)
from results.keys import assignments, cells_of
from results.store.records import Plan, Point, Status
from results.store.state import State
from results.store.traits import Objective, Traits
from results.tables.rows import lossy_methods, stored_cells
from results.tables.settings import without_implied

MAX_COLUMNS = 20
OTHER_SETTINGS = "other_settings"  # holds the settings that do not fit, as KEY=VALUE

_SIGNIFICANT_DIGITS = 4
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.I)  # records hold these as text


def summary_rows(plan: Plan, rows_by_point: Mapping[str, Row], states: Mapping[str, State]) -> list[Row]:
    """Return the rows of summary.csv, which has at most `MAX_COLUMNS` columns and no empty one."""
    rows = [stored_cells(rows_by_point[point.id]) for point in plan.points]
    settings = _varied_settings(plan, rows)
    speeds = _filled(rows, [speed_column(point.traits) or LATENCY.name for point in plan.points])
    essential = _filled(rows, [*_essential_results(rows), *speeds])
    settings = [name for name in settings if name not in essential]

    room = max(1, MAX_COLUMNS - 1 - len(essential))
    if len(settings) > room:
        overflow = settings[room - 1 :]
        rows = [row | {OTHER_SETTINGS: assignments(cells_of(row, overflow))} for row in rows]
        settings = [*settings[: room - 1], OTHER_SETTINGS]

    figures = chain.from_iterable(workload_figures(plan.points, states).values())
    optional = _filled(rows, [*figures, *_optional_results(rows)])
    results = list(dict.fromkeys(name for name in [*essential, *optional] if name not in settings))
    results = _in_table_order(results[: MAX_COLUMNS - 1 - len(settings)], speeds)
    return [
        {name: row.get(name) for name in ("point", *settings)}
        | {name: _rounded(row.get(name)) for name in results}
        for row in rows
    ]


def speed_column(traits: Traits) -> str | None:
    """Return the column of a workload's objective, or else of its measure of speed, if it has either."""
    if traits.objective:
        return traits.objective.column
    return traits.rate.column if traits.rate else None


def workload_figures(points: Iterable[Point], states: Mapping[str, State]) -> dict[Cell, list[str]]:
    """Return the first few numeric columns that each workload reported, if it asks for them to be shown."""
    shown_elsewhere = {*filter(is_reserved, COLUMNS), *Objective.INTERVAL, "profiled_s"}
    for column in COLUMNS.values():
        if column.heading:
            shown_elsewhere |= {column.name, column.heading}
    found: dict[Cell, list[str]] = {}
    for point in points:
        state, limit = states[point.id], point.traits.columns_shown
        if state.status != Status.OK or not limit:
            continue
        names = found.setdefault(point.labels.get("workload"), [])
        for name, cell in state.records[0].columns.items():
            is_new = name not in names and name not in shown_elsewhere and name != speed_column(point.traits)
            if is_new and is_figure(cell) and len(names) < limit:
                names.append(name)
    return found


def is_figure(cell: Cell) -> bool:
    """Return whether a cell is a number, or the text that a record holds for NaN or infinity."""
    return type(cell) in (int, float) or bool(_NOT_FINITE.fullmatch(str(cell)))


def method_figures(rows: Iterable[Row]) -> list[Column]:
    """Return the columns that describe a lossy method which one of these rows uses."""
    methods = set(chain.from_iterable(map(lossy_methods, rows)))
    return [column for column in COLUMNS.values() if column.lossy_key in methods]


def extra_measures(rows: Iterable[Row]) -> list[str]:
    """Return the `worst_NAME` column of each measure that the user added with the key `quality`."""
    names = dict.fromkeys(chain(*rows))
    worst = [name for name in names if name.startswith("worst_")]
    return [name for name in worst if name.removeprefix("worst_") in names]


def _varied_settings(plan: Plan, rows: Sequence[Row]) -> list[str]:
    """Return the swept keys, labels and tags that differ between rows."""
    labels = chain.from_iterable(point.labels for point in plan.points)
    options = [name for name in dict.fromkeys(labels) if "." in name]  # a point's name gives its degrees
    tags = [TAG_PREFIX + name for point in plan.points for name in point.tags]
    varied = []
    for name in dict.fromkeys([*_declared(Summary.IF_VARIED), *plan.swept, *options, *tags]):
        values = {row.get(name) for row in rows}
        if name not in plan.swept and name not in tags:  # an empty cell only means that it does not apply
            values.discard(None)
        if len(values) > 1:
            varied.append(name)
    return without_implied(rows, varied)


def _essential_results(rows: Sequence[Row]) -> list[str]:
    names = _declared(Summary.ALWAYS)
    if any(map(lossy_methods, rows)):
        names += _declared(Summary.IF_LOSSY)
    if all(row.get(REFERENCE_SPEEDUP.name) in (None, row.get(SPEEDUP.name)) for row in rows):
        names.remove(REFERENCE_SPEEDUP.name)
    return names


def _optional_results(rows: Sequence[Row]) -> list[str]:
    of_methods = [column.name for column in method_figures(rows)]
    names = [*extra_measures(rows), *_declared(Summary.IF_ROOM), *of_methods]
    if all(row.get("reference_psnr_db") == row.get("worst_psnr_db") for row in rows):
        names.remove("reference_psnr_db")
    return names


def _declared(when: Summary) -> list[str]:
    return [column.name for column in COLUMNS.values() if column.summary == when]


def _filled(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    """Return the names, each once, of the columns that are not empty in every row."""
    return [name for name in dict.fromkeys(names) if any(row.get(name) not in (None, "") for row in rows)]


def _in_table_order(names: list[str], speeds: Sequence[str]) -> list[str]:
    """Sort columns as results.csv does, except that a workload's measure of speed follows the latency."""
    position = {name: index for index, name in enumerate(COLUMNS)}
    position |= dict.fromkeys(speeds, position[LATENCY.name])
    return sorted(names, key=lambda name: position.get(name, len(COLUMNS)))


def _rounded(cell: Cell) -> Cell:
    """Round a float to a few significant digits, but never in front of the decimal point."""
    if not isinstance(cell, float) or not math.isfinite(cell):
        return cell
    if abs(cell) >= 10**_SIGNIFICANT_DIGITS:
        return round(cell, 0)
    return float(f"{cell:.{_SIGNIFICANT_DIGITS}g}")
