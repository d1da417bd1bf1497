"""The columns that people are shown, in the terminal, the page and Markdown alike."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from results import units
from results.columns import (
    COLUMNS,
    COMMUNICATION,
    LATENCY,
    MEMORY,
    SENT,
    Column,
    Row,
    Scope,
    is_reserved,
    of_scope,
)
from results.store.records import Cell, Point, Status
from results.store.traits import Objective, Traits
from results.tables.merge import Merge
from results.tables.rows import has_lossy_layout, number, why_untimed

_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.I)  # records hold these as text


def numbers(*scopes: Scope) -> dict[str, str]:
    """Return the column behind each heading that stands for a number."""
    return {column.heading: column.name for column in of_scope(*scopes) if column.heading}


NUMBERS = numbers(Scope.LABEL, Scope.ALL, Scope.SOME)


def rate_figure(traits: Traits) -> Column | None:
    """The workload's objective or its own measure of speed, if it has one that is not shown anyway."""
    if (goal := traits.objective) and goal.column not in (LATENCY.name, MEMORY.name):
        heading = f"{goal.column} ({'max' if goal.maximise else 'min'})"
        return Column(goal.column, float, heading=heading, title=heading)
    rate = traits.rate
    return Column(rate.column, float, heading=rate.heading, title=rate.title) if rate else None


def rates(merge: Merge) -> dict[Cell, Column]:
    """Those measures, by workload."""
    traits = {point.labels.get("workload"): point.traits for point in merge.points.values()}
    return {workload: figure for workload, one in traits.items() if (figure := rate_figure(one))}


def workload_figures(merge: Merge) -> dict[Cell, list[str]]:
    """The first few numeric columns of each workload that asks for them to be shown."""
    taken = {*filter(is_reserved, COLUMNS), *NUMBERS, "profiled_s", COMMUNICATION.name, *Objective.INTERVAL}
    ranked_by = {(workload, figure.name) for workload, figure in rates(merge).items()}
    found: dict[Cell, list[str]] = defaultdict(list)
    for point, state in merge.states.items():
        workload, most = merge.rows[point]["workload"], merge.points[point].traits.columns_shown
        if state.status == Status.OK and most:
            names = [name for name, value in state.records[0].columns.items() if _is_figure(value)]
            names = [name for name in names if (workload, name) not in ranked_by]
            found[workload] += [name for name in names if name not in taken and name not in found[workload]]
            del found[workload][most:]
    return dict(found)


def _is_figure(cell: Cell) -> bool:
    return type(cell) in (int, float) or bool(_NOT_FINITE.fullmatch(str(cell)))


def _own_cell(cell: Cell) -> str:
    return units.label(cell) if isinstance(cell, str) else units.rate(cell)


def table(merge: Merge) -> list[dict[str, str]]:
    """A row a point, by heading. Every row has every heading, so that columns keep their order."""
    own, rows = workload_figures(merge), [merge.rows[point] for point in merge.points]
    speeds = rates(merge)
    blank = dict.fromkeys([*(one.heading for one in speeds.values()), *chain(*own.values())], "")

    def figures(row: Row) -> dict[str, str]:
        cells = {name: _own_cell(row.get(name)) for name in own.get(row["workload"], [])}
        if speed := speeds.get(row["workload"]):
            cells[speed.heading] = speed.show(row.get(speed.name))
        return blank | cells

    points = merge.points.values()
    apart = any(point.reference not in (None, point.baseline) for point in points)
    return [
        _cells(row, point, merge.folder.plan.swept, figures(row)) | _against_reference(row, point, apart)
        for row, point in zip(rows, points, strict=True)
    ]


def _cells(row: Row, point: Point, swept: Sequence[str], own: dict[str, str]) -> dict[str, str]:
    role = "reference" if point.reference == point.id else "baseline" if point.baseline == point.id else ""
    error = role or units.error(row.get("rel_error"))
    interval = units.interval(row.get("latency_low_s"), row.get("latency_high_s"))
    return {
        "point": str(row["point"]),
        **{key: units.label(row.get(key)) for key in swept},
        "status": str(row["status"]),
        "latency": units.seconds(row.get("latency_s")),
        "interval": interval if row.get("repeats") != 1 else "",
        "speedup": why_untimed(row) or units.ratio(row.get("speedup")),
        **own,
        **{one.heading: one.show(row.get(one.name)) for one in (MEMORY, SENT, COMMUNICATION)},
        "error": error + (" (lossy)" if has_lossy_layout(row) else "") if row.get("checked") else "",
    }


def _against_reference(row: Row, point: Point, apart: bool) -> dict[str, str]:
    """`apart` is whether the sweep has baselines that are not references, so that these figures are news."""
    figures = {} if point.reference == point.id else row
    differs = number(figures, "worst_psnr_db") < math.inf
    shown = ["reference_speedup", "reference_error"] * apart + ["reference_psnr_db"]
    return {
        "blocks run": units.percent(row.get("blocks_run")) if "cache" in point.lossy else "",
        **{COLUMNS[name].heading: COLUMNS[name].show(figures.get(name)) for name in shown},
        "worst": units.decibels(row["worst_psnr_db"]) if differs and number(row, "pictures") > 1 else "",
        "SSIM": f"{number(row, 'reference_ssim'):.3f}" if differs and row.get("reference_ssim") else "",
    }


def filled(rows: Sequence[dict[str, str]]) -> list[str]:
    """The headings with something under them."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    return [heading for heading in headings if any(row.get(heading) for row in rows)]
