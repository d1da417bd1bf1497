"""This module charts a probe's results: the speed of each device, and of the links between ranks."""

from collections import defaultdict
from itertools import chain, cycle

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from results import units
from results.columns import Row
from results.report.drawing import HALF, PALETTE, WIDE, Chart, doubling_x, finish, show_as
from results.store.state import State
from results.tables.rows import number


def check_charts(state: State, table: str) -> list[Chart]:
    checks: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for record in state.records:
        for row in record.tables.get(table, []):
            if row.get("tflops") or row.get("bytes_per_s"):
                checks[str(row["section"])][str(row["check"])].append(row | {"rank": record.rank})
    charts = [_matmul(checks["speed"])] if checks["speed"] else []
    if checks["links"]:
        shared = any(record.shared for record in state.records)
        charts.append(_links(checks["links"], shared))
    return charts


def _matmul(checks: dict[str, list[Row]]) -> Chart:
    figure = Figure(HALF)
    width = 0.8 / len(checks)
    axes = figure.subplots()
    for index, ((name, rows), colour) in enumerate(zip(checks.items(), cycle(PALETTE), strict=False)):
        places = [number(row, "rank") - 0.4 + (index + 0.5) * width for row in rows]
        rates = [number(row, "tflops") for row in rows]
        axes.bar(places, rates, width, color=colour, label=name.removeprefix("matmul "))
    axes.set(title="Matrix products", xlabel="rank", ylabel="TFLOP/s")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(False, axis="x")
    figure.legend(loc="outside right center")
    return finish(figure, "matmul", "Each device is measured by the first rank on it.")


def _links(checks: dict[str, list[Row]], shared: bool) -> Chart:
    figure = Figure((WIDE, HALF[1]))
    panels = {
        "latency_s": ("Time for one exchange", units.seconds),
        "bytes_per_s": ("Bytes sent by a rank", lambda rate: f"{units.size(rate)}/s"),
    }
    for axes, (column, (title, show)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for (name, rows), colour in zip(checks.items(), cycle(PALETTE), strict=False):
            line = sorted((number(row, "message_bytes"), number(row, column)) for row in rows)
            axes.plot(*zip(*line, strict=True), "o-", color=colour, label=name)
        doubling_x(axes, (number(row, "message_bytes") for row in chain(*checks.values())))
        axes.set(title=title, xlabel="message size", yscale="log")
        show_as(axes.xaxis, units.size)
        show_as(axes.yaxis, show)
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(
            axes.yaxis.get_major_formatter() if high < 10 * low else NullFormatter()
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    caption = "The ranks shared devices, so this chart says nothing about a real link."
    return finish(figure, "links", caption if shared else "Each time is that of the slowest rank.")
