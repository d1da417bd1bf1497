"""This module charts the layouts of a task: their scaling, their error, and their time and memory."""

import math
from collections import defaultdict
from itertools import cycle

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from results import units
from results.columns import COMMUNICATION, LATENCY, MEMORY, SENT, Column, Row
from results.display import columns
from results.ranking.ranker import BOUND, KINDS, is_lossy, kind, latency
from results.ranking.tasks import TaskGroup, row_name
from results.report.bars import MOST_BARS, THICKNESS, Bars
from results.report.drawing import (
    GREY,
    HALF,
    INK,
    LEFT_OUT,
    MARKERS,
    PALETTE,
    Chart,
    doubling_x,
    finish,
    show_as,
)
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import has_lossy_layout, number, ranks

_KIND_COLOURS = {
    "exact": "#4a97c9",
    "lossy": "#eeb84a",
    "unchecked": "#b99ad0",
    "shared": "#c5cbd2",
    BOUND: "#8c949c",
    Status.WRONG: "#e0745a",
}
_STRATEGIES = ("ulysses", "pipefusion", "ring", "patch", "tensor", "cfg", "data", "fsdp")
_COLOURS = dict(zip(_STRATEGIES, PALETTE, strict=False)) | {"hybrid": INK}
_MOST_NAMED = 12


def layout_charts(merge: Merge, group: TaskGroup) -> list[Chart]:
    measured = [row for row in group.rows if kind(row) in _KIND_COLOURS]
    if len(measured) < 2 or not group.traits.ranked:
        return []
    valid = [row for row in measured if kind(row) in KINDS and row["latency_low_s"]]
    # A speedup from fewer steps or fewer bits does not belong in a chart of scaling.
    charts = (
        _scaling([row for row in valid if not merge.points[str(row["point"])].lossy]),
        _error(measured),
        _bars(merge, measured, group),
    )
    return [chart for chart in charts if chart]


def _strategy(row: Row) -> str:
    return str(row["parallel"]) if row["parallel"] in _COLOURS else "hybrid"


def _scaling(rows: list[Row]) -> Chart | None:
    """Chart speedup against ranks. If the task does not fit one rank, start from the fewest that ran."""
    if not rows:
        return None
    start = min(rows, key=lambda row: (ranks(row), is_lossy(row), latency(row)))
    rows = [row for row in rows if row.get("device") == start.get("device")]
    counts = sorted({ranks(row) for row in rows})
    if len(counts) < 2:
        return None
    lines: dict[tuple[str, str], dict[int, Row]] = defaultdict(dict)
    for row in sorted(rows, key=latency):
        if ranks(row) > 1:
            marks = ["lossy" if is_lossy(row) else "", "" if row.get("checked") else "unchecked"]
            lines[_strategy(row), ", ".join(filter(None, marks))].setdefault(ranks(row), row)

    figure = Figure(HALF)
    axes = figure.subplots()
    axes.plot(counts, [count / counts[0] for count in counts], color=GREY, linestyle=":", label="ideal")
    for (strategy, notes), best in lines.items():
        line = sorted(best.values(), key=ranks)
        if counts[0] == 1:
            line.insert(0, start)
        middle = [latency(start) / latency(row) for row in line]
        top = [latency(start) / number(row, "latency_low_s") for row in line]
        bottom = [latency(start) / number(row, "latency_high_s") for row in line]
        x = [ranks(row) for row in line]
        colour = _COLOURS[strategy]
        label = f"{strategy}\n({notes})" if notes else strategy
        axes.plot(x, middle, "o--" if notes else "o-", color=colour, label=label)
        axes.vlines(x, bottom, top, color=colour, linewidth=1)
    doubling_x(axes, counts)
    axes.set_yscale("log", base=2)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if high / low < 5 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}×"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(title="Scaling", xlabel="ranks", ylabel=f"speedup over {units.counted(counts[0], 'rank')}")
    figure.legend(loc="outside right center")
    caption = f"Each line shows a strategy's fastest layouts on {start.get('device')}. {LEFT_OUT}"
    return finish(figure, "scaling", caption)


def _error(rows: list[Row]) -> Chart | None:
    """Chart error against latency for the layouts that reuse activations from an earlier step."""
    lossy = [row for row in rows if row["status"] == Status.OK and has_lossy_layout(row)]
    lossy = [row for row in lossy if 0 < number(row, "rel_error") < math.inf]
    # Times on shared devices must not be compared with real ones, so they are drawn only on their own.
    lossy = [row for row in lossy if not row.get("shared")] or lossy
    if not lossy:
        return None
    shared = bool(lossy[0].get("shared"))
    counts = sorted({ranks(row) for row in lossy})
    markers = dict(zip(counts, cycle(MARKERS), strict=False))

    figure = Figure(HALF)
    axes = figure.subplots()
    for row in lossy:
        colour = _COLOURS["patch" if number(row, "patch") > 1 else "pipefusion"]
        axes.plot(latency(row), number(row, "rel_error"), markers[ranks(row)], color=colour, alpha=0.8)
    keys: list[Artist] = []
    for axis in ("patch", "pipefusion"):
        if any(number(row, axis) > 1 for row in lossy):
            keys.append(Patch(color=_COLOURS[axis], label=axis))
    for count, marker in markers.items():
        keys.append(
            Line2D([], [], linestyle="", marker=marker, color=GREY, label=units.counted(count, "rank"))
        )
    exact = [latency(row) for row in rows if kind(row) == "exact" and ranks(row) <= counts[-1]]
    if exact and not shared:
        keys.append(axes.axvline(min(exact), color=INK, linestyle=":", label="fastest exact"))
    few = len(lossy) <= _MOST_NAMED
    for row in lossy if few else _labelled(lossy):
        position = latency(row), number(row, "rel_error")
        point_number = str(row["point"]).partition("-")[0]
        axes.annotate(point_number, position, xytext=(4, 4), textcoords="offset points", fontsize=8)

    errors = [number(row, "rel_error") for row in lossy]
    if max(errors) > 10 * min(errors):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(errors) < 300 * min(errors) else (1,)))
    else:
        axes.set_ylim(0, 1.1 * max(errors))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    show_as(axes.xaxis, units.seconds)
    title = "Error against latency" + (", on random weights" if lossy[0].get("quality_note") else "")
    axes.set(
        title=title, xlabel="latency" + (" on shared devices" if shared else ""), ylabel="relative error"
    )
    figure.legend(handles=keys, loc="outside right center")
    caption = "Each marker is a lossy layout, and a label is the number of its point."
    if not few:
        caption += " Only points on the Pareto front of latency and error are labelled."
    if lossy[0].get("quality_note"):
        caption += " The weights are random, so these errors say nothing about a trained model."
    return finish(figure, "error", caption)


def _labelled(rows: list[Row]) -> list[Row]:
    """Return the Pareto front of latency and error, without rows whose labels would overlap."""
    front: list[Row] = []
    for row in sorted(rows, key=latency):
        if not front or number(row, "rel_error") < 0.8 * number(front[-1], "rel_error"):
            front.append(row)
    return front


def _bars(merge: Merge, measured: list[Row], group: TaskGroup) -> Chart:
    rows = sorted(sorted(measured, key=latency)[:MOST_BARS], key=ranks)
    others = columns.rate_figure(group.traits), MEMORY, SENT, COMMUNICATION
    panels = [LATENCY]
    for column in others:
        if column and any(row.get(column.name) for row in rows):
            panels.append(column)
    bars = Bars(rows, len(panels))
    for axes, panel in zip(bars.panels, panels, strict=True):
        _panel(bars, axes, merge, panel)
    bars.name_rows([row_name(row, group.settings) for row in rows])
    kinds = {kind(row) for row in rows}
    keys = [Patch(color=colour, label=name) for name, colour in _KIND_COLOURS.items() if name in kinds]
    bars.figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    caption = (
        "Each bar shows the largest value over the ranks. The line on a latency bar is its confidence "
        "interval, and the ticks on a memory bar mark each rank's peak."
    )
    if len(rows) < len(measured):
        caption += f" These are the {len(rows)} fastest of {len(measured)} rows."
    return finish(bars.figure, "layouts", caption)


def _panel(bars: Bars, axes: Axes, merge: Merge, panel: Column) -> None:
    rows, places = bars.rows, bars.places
    values = [number(row, panel.name) for row in rows]
    axes.barh(places, values, THICKNESS, color=[_KIND_COLOURS[kind(row)] for row in rows])
    ends = values
    if panel == LATENCY:
        ends = [number(row, "latency_high_s") for row in rows]
        axes.hlines(places, [number(row, "latency_low_s") for row in rows], ends, color=INK, linewidth=1.2)
    if panel == MEMORY:
        ticks = []
        for row, place in zip(rows, places, strict=True):
            records = merge.states[str(row["point"])].records
            ticks += [(record.peak_memory_bytes, place) for record in records if record.peak_memory_bytes]
        axes.plot(*zip(*ticks, strict=True), "|", color=INK, markersize=6)
    bars.label(axes, panel, ends)
