"""This module charts a forecast: where each layout would spend its time, and whether it would fit."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from results import units
from results.columns import COLUMNS
from results.display.forecast_columns import BUBBLE, COMMUNICATION, COMPUTE
from results.ranking.ranker import TOO_LARGE, interval, kind, latency
from results.ranking.tasks import TaskGroup, row_name
from results.report.bars import MOST_BARS, THICKNESS, Bars
from results.report.drawing import INK, Chart, finish
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import number, ranks

LATENCY, MEMORY = COLUMNS["forecast_latency_s"], COLUMNS["forecast_peak_memory_bytes"]
_PARTS = {"computation": "#4a97c9", "pipeline bubble": "#b99ad0", "communication": "#eeb84a"}
_FITS, _TOO_LARGE, _HEADROOM = "#6dbf9e", "#e0745a", "#dde1e6"
_FADED = 0.4
_OFF_SCALE = 2  # a one-rank bar this many times longer than the next would make the others too short to read


def forecast_charts(merge: Merge, group: TaskGroup) -> list[Chart]:
    """Return the forecast chart of a task, which must have at least two rows that are ok."""
    forecast = sorted((row for row in group.rows if row["status"] == Status.OK), key=latency)
    caption = "These times are forecast. Communication is the time that transfers add after overlap."
    *others, slowest = forecast
    if ranks(slowest) == 1 and latency(slowest) > _OFF_SCALE * latency(others[-1]):
        forecast = others
        caption += f" One rank would take {units.seconds(latency(slowest))}, which is off the scale."
    rows = sorted(forecast[:MOST_BARS], key=ranks)
    headrooms = [float(row.get("forecast_headroom_bytes") or 0) for row in rows]
    bars = Bars(rows, panels=2)
    keys = _latency(bars, bars.panels[0]) + _memory(bars, bars.panels[1], headrooms)
    bars.name_rows([("" if row["exact"] else "(lossy) ") + row_name(row, group.settings) for row in rows])
    bars.figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))

    if any(kind(row) == TOO_LARGE for row in rows):
        caption += " Faded layouts would not fit."
    if oom := sum(row["status"] == Status.OOM for row in group.rows):
        caption += f" The chart leaves out {units.counted(oom, 'point')} that ran out of memory."
    if len(rows) < len(forecast):
        caption += f" These are the {len(rows)} fastest of {len(forecast)} rows."
    return [finish(bars.figure, "forecast", caption)]


def _latency(bars: Bars, axes: Axes) -> list[Artist]:
    compute, bubble, communication = (
        np.nan_to_num([number(row, part.name) for row in bars.rows])
        for part in (COMPUTE, BUBBLE, COMMUNICATION)
    )
    start = np.zeros(len(bars.rows))
    for colour, widths in zip(_PARTS.values(), (compute - bubble, bubble, communication), strict=True):
        colours = [(colour, _FADED if kind(row) == TOO_LARGE else 1) for row in bars.rows]
        axes.barh(bars.places, widths, THICKNESS, left=start, color=colours)
        start = start + widths
    keys: list[Artist] = [Patch(color=colour, label=name) for name, colour in _PARTS.items()]
    lows, highs = zip(*map(interval, bars.rows), strict=True)
    if lows != highs:
        keys.append(axes.hlines(bars.places, lows, highs, color=INK, linewidth=1, label="best to worst case"))
    bars.label(axes, LATENCY, highs)
    return keys


def _memory(bars: Bars, axes: Axes, headrooms: list[float]) -> list[Artist]:
    peaks = [number(row, MEMORY.name) for row in bars.rows]
    colours = [_TOO_LARGE if kind(row) == TOO_LARGE else _FITS for row in bars.rows]
    axes.barh(bars.places, peaks, THICKNESS, color=colours)
    names = {_FITS: "fits", _TOO_LARGE: TOO_LARGE}
    keys: list[Artist] = [
        Patch(color=colour, label=name) for colour, name in names.items() if colour in colours
    ]
    axes.barh(bars.places, headrooms, THICKNESS, left=peaks, color=_HEADROOM)
    keys.append(Patch(color=_HEADROOM, label="headroom"))
    capacities = [number(row, "forecast_card_bytes") for row in bars.rows if row.get("forecast_card_bytes")]
    capacity = min(capacities, default=0)
    if capacity:
        keys.append(axes.axvline(capacity, color=INK, linestyle=":", label=f"GPU, {units.size(capacity)}"))
    bars.label(axes, MEMORY, list(np.add(peaks, headrooms)), reach=1.04 * capacity)
    return keys
