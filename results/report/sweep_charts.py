"""This module charts several tasks together: a workload's main figure against the keys that were swept."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import units
from results.columns import LATENCY, MEMORY, Column, Row
from results.display import columns
from results.keys import assignments, cells_of
from results.ranking.ranker import KINDS, Ranker, kind
from results.ranking.tasks import TaskGroup
from results.report.drawing import (
    HALF,
    LEFT_OUT,
    MARKERS,
    PALETTE,
    WIDE,
    Chart,
    clipped,
    doubling_x,
    finish,
    show_as,
)
from results.tables.rows import number

# Of several swept numbers, the first of these goes along the x axis.
_SIZES = ("seq", "max_tokens", "height", "batch", "steps")
_MOST_BARS = 60

Best = list[tuple[Row, Row]]  # the swept keys of a row, and the row


def sweep_charts(family: Sequence[TaskGroup]) -> list[Chart]:
    """Chart the tasks of one workload and model against the keys that were swept."""
    best: Best = []
    for group in family:
        for row in _fastest(group):
            keys = {**group.keys, **group.version, **cells_of(row, group.settings)}
            best.append((keys, row))
    if len(family) < 2 or len(best) < 2 or not family[0].traits.ranked:
        return []
    main = columns.rate_figure(family[0].traits) or LATENCY
    panels = [panel for panel in (main, MEMORY) if any(row.get(panel.name) for _, row in best)]
    if not panels:
        return []
    key = _x_key(best)
    lines = _lines(best, key) if key else {}
    caption = f"The chart shows the best layout for each task and number of ranks. {LEFT_OUT}"
    if key and len(lines) <= 2 * len(PALETTE) and len(lines) < len(best):
        figure = Figure((WIDE, HALF[1]))
        grid = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, panel in zip(grid, panels, strict=True):
            _draw_lines(axes, lines, key, panel)
        if any(lines):
            figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right center")
    else:
        if len(best) > _MOST_BARS:
            caption += f" These are the first {_MOST_BARS} of {len(best)} rows."
        best = best[:_MOST_BARS]
        figure = Figure((WIDE, 1 + 0.26 * len(best)))
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, panel in zip(grid, panels, strict=True):
            _draw_bars(axes, best, panel)
    return [finish(figure, "sweep", caption)]


def _fastest(group: TaskGroup) -> list[Row]:
    found: dict[object, Row] = {}
    valid = (row for row in group.rows if kind(row) in KINDS)
    for row in Ranker(group.traits.objective).ranked(valid):
        settings = cells_of(row, group.settings).values()
        found.setdefault((row["n_gpus"], kind(row), *settings), row)
    return sorted(
        found.values(), key=lambda row: (number(row, "n_gpus"), KINDS.index(kind(row)), row["point"])
    )


def _x_key(best: Best) -> str | None:
    """Return the swept key for the x axis, which must be a number in every row."""
    numeric = list(best[0][0])
    for keys, _ in best:
        numeric = [key for key in numeric if type(keys.get(key)) in (int, float)]
    for size, key in product(_SIZES, numeric):
        if size in key:
            return key
    return numeric[0] if numeric else None


def _name(best: Best, keys: Row, row: Row) -> str:
    """Return a label with only the keys that distinguish this row from the others."""
    ranks = units.counted(int(number(row, "n_gpus")), "rank")
    parts = [
        assignments({key.removeprefix("workload."): value for key, value in keys.items()}),
        ranks if len({other["n_gpus"] for _, other in best}) > 1 else "",
        kind(row) if kind(row) != "exact" else "",
    ]
    return ", ".join(filter(None, parts))


def _lines(best: Best, key: str) -> dict[str, list[tuple[float, Row]]]:
    lines = defaultdict(list)
    for keys, row in sorted(best, key=lambda pair: number(pair[0], key)):
        others = {name: value for name, value in keys.items() if name != key}
        lines[_name(best, others, row)].append((number(keys, key), row))
    return lines


def _draw_lines(axes: Axes, lines: dict[str, list[tuple[float, Row]]], key: str, panel: Column) -> None:
    x_values: set[float] = set()
    for (name, line), colour, marker in zip(lines.items(), cycle(PALETTE), cycle(MARKERS), strict=False):
        x = [value for value, _ in line]
        y = [number(row, panel.name) for _, row in line]
        x_values.update(x)
        style = "-" if kind(line[0][1]) == "exact" else "--"
        axes.plot(x, y, marker + style, color=colour, label=clipped(name))
    if min(x_values) > 0 and max(x_values) >= 4 * min(x_values) and len(x_values) <= 12:
        doubling_x(axes, x_values)
    elif len(x_values) <= 12:
        axes.set_xticks(sorted(x_values), [f"{value:g}" for value in sorted(x_values)])
    axes.set(title=panel.title, xlabel=key, ylim=(0, 1.05 * axes.get_ylim()[1]))
    show_as(axes.yaxis, panel.show)


def _draw_bars(axes: Axes, best: Best, panel: Column) -> None:
    bars = axes.barh(range(len(best)), [number(row, panel.name) for _, row in best], 0.7, color="#4a97c9")
    axes.bar_label(bars, [panel.show(row.get(panel.name)) for _, row in best], padding=3, fontsize=8)
    axes.set_yticks(range(len(best)), [clipped(_name(best, keys, row)) for keys, row in best])
    axes.set(title=panel.title, ylim=(len(best) - 0.4, -0.6))
    axes.margins(x=0.15)
    axes.grid(False, axis="y")
    show_as(axes.xaxis, panel.show)
