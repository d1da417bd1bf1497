"""This module formats the cells of a forecast's table, for the terminal and the report alike."""

from results import units
from results.columns import COLUMNS, LATENCY, MEMORY, SENT, SPEEDUP, Cell, Column, Row, Scope
from results.display.columns import LOSSY, lossy_cell, numbers
from results.display.fitting import Cells
from results.ranking.ranker import interval
from results.store.records import EMULATED
from results.tables.merge import Merge
from results.tables.rows import is_emulated, number
from results.tables.settings import without_implied

COMPUTE, BUBBLE, COMMUNICATION = (COLUMNS[f"forecast_{name}_s"] for name in ("compute", "bubble", "comm"))
NUMBERS = numbers(Scope.LABEL, Scope.FORECAST) | {"forecast": LATENCY.name}

_FIGURES = (COMPUTE, BUBBLE, COMMUNICATION, SPEEDUP, MEMORY, SENT)


def table(merge: Merge) -> list[Cells]:
    """Return the cells of each point, by heading."""
    rows = [merge.rows[point] for point in merge.points]
    swept = without_implied(rows, merge.folder.plan.swept)
    links = {row.get("forecast_link") for row in rows} - {None}
    name_links = len(links) > 1 and "launcher.link" not in swept
    return [
        {
            "point": str(row["point"]),
            **{key: units.label(row.get(key)) for key in swept},
            "link": str(row.get("forecast_link") or "") if name_links else "",
            "status": str(row["status"]),
            LOSSY: lossy_cell(row),
            "forecast": _shown(row, LATENCY),
            "range": spread(row),
            **{figure.heading: _shown(row, figure) for figure in _FIGURES},
            "fits": yes_or_no(row.get("forecast_fits")),
            "note": "given" if row.get("forecast_given") else "",
        }
        for row in rows
    ]


def spread(row: Row) -> str:
    """Return a forecast's best and worst case relative to its latency, as in "-10% +20%"."""
    low, high = (end / number(row, LATENCY.name) - 1 for end in interval(row))
    return f"{low:+z.0%} {high:+z.0%}" if low < high else ""


def yes_or_no(cell: Cell) -> str:
    if cell is None:
        return ""
    return "yes" if cell else "no"


def _shown(row: Row, figure: Column) -> str:
    if figure is SPEEDUP and is_emulated(row):
        return EMULATED
    cell = row.get(figure.name)
    return "" if cell == 0 and figure in (BUBBLE, COMMUNICATION) else figure.show(cell)


def progress(row: Row) -> str:
    """Return the text that is printed when the forecast of a point is done."""
    too_large = ", would not fit" if row.get("forecast_fits") is False else ""
    return f"forecast {units.seconds(row.get(LATENCY.name))}{too_large}"
