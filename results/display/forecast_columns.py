"""The columns of a forecast that people are shown."""

from results import units
from results.columns import COLUMNS, LATENCY, MEMORY, SENT, SPEEDUP, Column, Row, Scope
from results.display.columns import numbers
from results.ranking.ranker import interval
from results.store.records import Cell
from results.tables.merge import Merge
from results.tables.rows import number

COMPUTE, BUBBLE, COMMUNICATION = (COLUMNS[f"forecast_{name}_s"] for name in ("compute", "bubble", "comm"))
NUMBERS = numbers(Scope.LABEL, Scope.FORECAST) | {"forecast latency": LATENCY.name}


def table(merge: Merge) -> list[dict[str, str]]:
    """A row a point, by heading."""
    rows, swept = [merge.rows[point] for point in merge.points], merge.folder.plan.swept
    links = {row.get("forecast_link") for row in rows} - {None}
    name_links = len(links) > 1 and "launcher.link" not in swept
    return [
        {
            "point": str(row["point"]),
            **{key: units.label(row.get(key)) for key in swept},
            "link": str(row.get("forecast_link") or "") if name_links else "",
            "status": str(row["status"]),
            "forecast latency": _shown(row, LATENCY),
            "range": spread(row),
            **{
                figure.heading: _shown(row, figure)
                for figure in (COMPUTE, BUBBLE, COMMUNICATION, SPEEDUP, MEMORY, SENT)
            },
            "fits": fits(row.get("forecast_fits")),
            "note": ", ".join(
                ["lossy"] * (row.get("exact") is False) + ["given"] * bool(row.get("forecast_given"))
            ),
        }
        for row in rows
    ]


def spread(row: Row) -> str:
    """Its range, about its latency."""
    low, high = (end / number(row, LATENCY.name) - 1 for end in interval(row))
    return f"{low:+z.0%} {high:+z.0%}" if low < high else ""


def fits(cell: Cell) -> str:
    return "" if cell is None else "yes" if cell else "no"


def _shown(row: Row, figure: Column) -> str:
    cell = row.get(figure.name)
    return "" if cell == 0 and figure in (BUBBLE, COMMUNICATION) else figure.show(cell)


def progress(row: Row) -> str:
    too_large = ", would not fit" if row.get("forecast_fits") is False else ""
    return f"forecast {units.seconds(row.get(LATENCY.name))}{too_large}"
