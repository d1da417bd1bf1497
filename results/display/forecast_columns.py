"""The columns of a forecast that people are shown."""

from results import units
from results.display.columns import Figure
from results.forecast.ranking import interval, is_given
from results.store.records import Cell
from results.tables.merge import Merge
from results.tables.rows import Row, number

LATENCY = Figure("forecast_latency_s", "forecast latency", "Forecast latency", units.seconds)
COMPUTE = Figure("forecast_compute_s", "compute", "Compute", units.seconds)
BUBBLE = Figure("forecast_bubble_s", "bubble", "Pipeline bubble", units.seconds)
COMMUNICATION = Figure("forecast_comm_s", "comm", "Communication", units.seconds)
SPEEDUP = Figure("forecast_speedup", "speedup", "Forecast speedup", units.ratio)
MEMORY = Figure("forecast_peak_memory_bytes", "peak memory", "Forecast peak memory per rank", units.size)
SENT = Figure("forecast_sent_bytes", "sent", "Forecast bytes sent in a run", units.size)

_FIGURES = (LATENCY, COMPUTE, BUBBLE, COMMUNICATION, SPEEDUP, MEMORY, SENT)
NUMBERS = {"ranks": "n_gpus"} | {figure.heading: figure.column for figure in _FIGURES}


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
            LATENCY.heading: _shown(row, LATENCY),
            "range": spread(row),
            **{figure.heading: _shown(row, figure) for figure in _FIGURES[1:]},
            "fits": fits(row.get("forecast_fits")),
            "note": ", ".join(["stale"] * (row.get("exact") is False) + ["given"] * is_given(row)),
        }
        for row in rows
    ]


def spread(row: Row) -> str:
    """Its range, about its latency."""
    low, high = (end / number(row, LATENCY.column) - 1 for end in interval(row))
    return f"{low:+z.0%} {high:+z.0%}" if low < high else ""


def fits(cell: Cell) -> str:
    return "" if cell is None else "yes" if cell else "no"


def _shown(row: Row, figure: Figure) -> str:
    cell = row.get(figure.column)
    return "" if cell == 0 and figure in (BUBBLE, COMMUNICATION) else figure.show(cell)


def progress(row: Row) -> str:
    too_large = ", would not fit" if row.get("forecast_fits") is False else ""
    return f"forecast {units.seconds(row.get(LATENCY.column))}{too_large}"
