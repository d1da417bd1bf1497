"""This module formats the cells of a measured sweep's table, for the terminal and the report alike."""

import math
from collections.abc import Sequence
from itertools import chain

from results import units
from results.columns import (
    COLUMNS,
    LATENCY,
    MEMORY,
    REFERENCE_SPEEDUP,
    SENT,
    Cell,
    Column,
    Row,
    Scope,
    of_scope,
)
from results.display.fitting import Cells
from results.store.records import Point
from results.store.traits import Traits
from results.tables.merge import Merge
from results.tables.rows import lossy_methods, number, why_untimed
from results.tables.settings import without_implied
from results.tables.summary import extra_measures, method_figures, workload_figures

LOSSY = "lossy"  # the heading over a row's lossy methods

_REFERENCE_ERROR, _PSNR, _WORST_PSNR, _SSIM = (
    COLUMNS[name] for name in ("reference_error", "reference_psnr_db", "worst_psnr_db", "reference_ssim")
)
_END_TO_END = COLUMNS["end_to_end_s"]
# Workloads report these, and a table shows each for every row that has it.
_OPTIONAL_FIGURES = [column for column in of_scope(Scope.SOME) if column.heading and not column.lossy_key]


def numbers(*scopes: Scope) -> dict[str, str]:
    """Return the name of the column behind each heading that stands for a number."""
    return {column.heading: column.name for column in of_scope(*scopes) if column.heading}


NUMBERS = numbers(Scope.LABEL, Scope.ALL, Scope.SOME)


def rate_figure(traits: Traits) -> Column | None:
    """Return a workload's objective or else its measure of speed, unless every table shows that anyway."""
    objective, rate = traits.objective, traits.rate
    if objective and objective.column not in (LATENCY.name, MEMORY.name):
        heading = f"{objective.column} ({'max' if objective.maximise else 'min'})"
        return Column(objective.column, float, heading=heading, title=heading)
    return Column(rate.column, float, heading=rate.heading, title=rate.title) if rate else None


def rates(merge: Merge) -> dict[Cell, Column]:
    """Return the `rate_figure` of each of the sweep's workloads that has one."""
    traits_of = {point.labels.get("workload"): point.traits for point in merge.points.values()}
    figures = {workload: rate_figure(traits) for workload, traits in traits_of.items()}
    return {workload: figure for workload, figure in figures.items() if figure}


def quality_headings(rows: Sequence[Row]) -> list[str]:
    """Return the headings that move to a second table if one table is too wide."""
    declared = [*method_figures(rows), _REFERENCE_ERROR, _PSNR, _WORST_PSNR, _SSIM]
    return [LOSSY, "error", *(column.heading for column in declared), *extra_measures(rows)]


def table(merge: Merge) -> list[Cells]:
    """Return the cells of each point by heading. Every row has every heading, so columns keep their order."""
    rows = [merge.rows[point] for point in merge.points]
    reported = workload_figures(merge.points.values(), merge.states)
    speeds = rates(merge)
    blank = dict.fromkeys([*(speed.heading for speed in speeds.values()), *chain(*reported.values())], "")
    swept = without_implied(rows, merge.folder.plan.swept)
    has_two_bases = _has_two_bases(rows)
    of_methods, measures = method_figures(rows), extra_measures(rows)

    result = []
    for row, point in zip(rows, merge.points.values(), strict=True):
        against_reference = {} if point.reference == point.id else row
        cells = {"point": point.id} | {key: units.label(row.get(key)) for key in swept}
        cells |= _time_cells(row)
        if has_two_bases:
            cells |= _shown(against_reference, REFERENCE_SPEEDUP)
        cells |= blank | {name: _reported_cell(row.get(name)) for name in reported.get(row["workload"], [])}
        if speed := speeds.get(row["workload"]):
            cells |= _shown(row, speed)
        cells |= _shown(row, MEMORY, SENT, *_OPTIONAL_FIGURES)
        if row.get(_END_TO_END.name) == row.get(LATENCY.name):  # a whole pipeline's latency is end to end
            cells[_END_TO_END.heading] = ""
        cells["error"] = _check_error(row, point)
        if has_two_bases:
            cells |= _shown(against_reference, _REFERENCE_ERROR)
        cells |= _picture_cells(against_reference)
        cells |= {name: _reported_cell(against_reference.get(name)) for name in measures}
        for column in of_methods:
            cells |= _shown(row if column.lossy_key in point.lossy else {}, column)
        result.append(cells)
    return result


def legend(rows: Sequence[Row]) -> list[str]:
    """Return a sentence that tells the baseline's columns from the reference's, if the table has both."""
    if not _has_two_bases(rows):
        return []
    return [
        "Speedup and error compare a row with one rank under the same settings. The ref. columns compare it "
        "with the reference, which uses no lossy method."
    ]


def _has_two_bases(rows: Sequence[Row]) -> bool:
    """Return whether any row's reference differs from its baseline, so that figures against both matter."""
    measured = [row for row in rows if "latency_s" in row]
    return any(row.get("reference") not in (None, row["baseline"]) for row in measured)


def _shown(row: Row, *figures: Column) -> Cells:
    return {figure.heading: figure.show(row.get(figure.name)) for figure in figures}


def _time_cells(row: Row) -> Cells:
    interval = units.interval(row.get("latency_low_s"), row.get("latency_high_s"))
    return {
        "status": str(row["status"]),
        LOSSY: lossy_cell(row),
        "latency": units.seconds(row.get("latency_s")),
        "interval": interval if row.get("repeats") != 1 else "",
        "speedup": why_untimed(row) or units.ratio(row.get("speedup")),
    }


def lossy_cell(row: Row) -> str:
    """Return a row's lossy methods in short, as in `cache+steps`."""
    return "+".join(key.removeprefix("workload.") for key in lossy_methods(row))


def _reported_cell(cell: Cell) -> str:
    return units.label(cell) if isinstance(cell, str) else units.rate(cell)


def _check_error(row: Row, point: Point) -> str:
    """Return the error in a row's output check, or its role if other rows are checked against it."""
    if not row.get("checked"):
        return ""
    if point.reference == point.id:
        return "reference"
    return "baseline" if point.baseline == point.id else units.error(row.get("rel_error"))


def _picture_cells(row: Row) -> Cells:
    differs = number(row, _WORST_PSNR.name) < math.inf
    has_ssim = differs and row.get(_SSIM.name)
    return {
        **_shown(row, _PSNR),
        **_shown(row if differs and number(row, "pictures") > 1 else {}, _WORST_PSNR),
        _SSIM.heading: f"{number(row, _SSIM.name):.3f}" if has_ssim else "",
    }
