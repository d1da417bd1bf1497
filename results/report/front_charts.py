"""This module charts a task's Pareto fronts: latency against cost, and latency against quality."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from results import units
from results.ranking.options import Option
from results.ranking.ranker import TOO_LARGE, pareto_front
from results.report.drawing import GREY, INK, PALETTE, WIDE, Chart, finish, show_as
from results.store.records import one_line

_EXACT, _LOSSY = PALETTE[:2]
_MOST_NAMED = 18  # in a chart
_HEIGHT = 4.2  # inches

Position = Callable[[Option], tuple[float, float]]


@dataclass(frozen=True)
class Front:
    chart: Chart
    options: list[Option]  # the rows on the Pareto front, the fastest first


def fronts(options: Sequence[Option]) -> list[Front]:
    """Return the Pareto fronts of the options that could be picked, if there are at least two."""
    eligible = [option for option in options if option.eligible and option.kind != TOO_LARGE]
    timed = [option for option in eligible if option.latency_s > 0]
    if len(timed) < 2:
        return []
    return list(filter(None, [_cost(timed), _quality(timed)]))


def _cost(options: list[Option]) -> Front:
    """Chart latency against cost. Exact rows get a separate front, since lossy ones may not be acceptable."""

    def position(option: Option) -> tuple[float, float]:
        return option.latency_s, option.gpu_seconds

    exact = pareto_front((option for option in options if not option.lossy), position)
    lossy = [option for option in pareto_front(options, position) if option.lossy]
    axes = _axes(options, position, "Latency against cost", "GPU-seconds a sample")
    _scale(axes.yaxis, axes.set_yscale, [option.gpu_seconds for option in options], units.rate)
    for line, colour in ((exact, _EXACT), (lossy, _LOSSY)):
        _steps(axes, [position(option) for option in line], colour)
    caption = "Labelled points are on the Pareto front of latency and cost: no point is faster and cheaper."
    if lossy:
        caption += " Exact points are compared only with each other."
    return _finish(axes, exact + lossy, position, "cost", caption)


def _quality(options: list[Option]) -> Front | None:
    """Chart latency against quality. Exact rows lose nothing, so they lie on a line above the lossy ones."""
    lossy = [option for option in options if option.lossy and not option.random_weights]
    lossy = [option for option in lossy if not math.isnan(option.worst_psnr_db)]
    if not lossy:
        return None
    finite = [option.worst_psnr_db for option in lossy if option.worst_psnr_db < math.inf] or [50.0]
    gap = max(0.15 * (max(finite) - min(finite)), 1.0)
    top = max(finite) + gap

    def position(option: Option) -> tuple[float, float]:
        return option.latency_s, min(option.worst_psnr_db, top) if option.lossy else top

    shown = [*(option for option in options if not option.lossy), *lossy]
    best = pareto_front(shown, lambda option: (option.latency_s, -position(option)[1]))
    axes = _axes(shown, position, "Latency against quality", "PSNR of the worst picture")
    bottom = min(finite) - gap
    ticks = [tick for tick in MaxNLocator(6).tick_values(bottom, top) if bottom < tick < top - gap / 2]
    axes.set_yticks([*ticks, top], [*(f"{tick:g} dB" for tick in ticks), "no loss"])
    axes.set_ylim(bottom, top + gap / 2)
    _steps(axes, [position(option) for option in best], GREY)
    caption = (
        "Labelled points are on the Pareto front of latency and quality: no point is faster and better. "
        "PSNR is measured against the reference's pictures."
    )
    return _finish(axes, best, position, "quality", caption)


def _axes(options: Sequence[Option], position: Position, title: str, ylabel: str) -> Axes:
    axes = Figure((WIDE, _HEIGHT)).subplots()
    size = 5 if len(options) > 40 else 7
    for lossy, label, style in ((False, "exact", "o"), (True, "lossy", "^")):
        positions = [position(option) for option in options if option.lossy == lossy]
        if positions:
            axes.plot(
                *zip(*positions, strict=True),
                style,
                color=_colour(lossy),
                alpha=0.55,
                mew=0,
                ms=size,
                label=label,
            )
    _scale(axes.xaxis, axes.set_xscale, [option.latency_s for option in options], units.seconds)
    if options[0].forecast:
        axes.set(title=f"{title}, as forecast", xlabel="forecast latency", ylabel=ylabel)
    else:
        axes.set(title=title, xlabel="latency", ylabel=ylabel)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return axes


def _colour(lossy: bool) -> str:
    return _LOSSY if lossy else _EXACT


def _scale(
    axis: Axis, set_scale: Callable[[str], None], values: list[float], show: Callable[[float], str]
) -> None:
    span = max(values) / min(values)
    if span > 8:
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
        axis.set_minor_formatter(NullFormatter())
    show_as(axis, show)


def _steps(axes: Axes, positions: list[tuple[float, float]], colour: str) -> None:
    if positions:
        axes.step(*zip(*positions, strict=True), where="post", color=colour, linewidth=1.5, zorder=1.5)


def _finish(axes: Axes, best: list[Option], position: Position, name: str, caption: str) -> Front:
    """Label the rows of a front in a column beside the chart, where the labels cannot overlap."""
    for option in best:
        axes.plot(*position(option), "^" if option.lossy else "o", color=_colour(option.lossy), ms=8, mec=INK)
    ordered = sorted(best, key=lambda option: position(option)[1])
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_NAMED)).round().astype(int)
    named = [ordered[place] for place in places]
    axes.autoscale_view()
    to_axes = axes.transData + axes.transAxes.inverted()
    heights = _spaced([float(to_axes.transform(position(option))[1]) for option in named], 1 / _MOST_NAMED)
    leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkB": 4, "relpos": (0, 0.5)}
    for option, height in zip(named, heights, strict=True):
        text = one_line(option.name.replace(" workload.", " "), 64)
        axes.annotate(text, position(option), (1.02, height), "data", "axes fraction", leader, va="center")
    if len(named) < len(best):
        caption += f" The chart labels {len(named)} of the {len(best)} points, and the table lists them all."
    assert isinstance(axes.figure, Figure)
    return Front(finish(axes.figure, name, caption), sorted(best, key=lambda option: option.latency_s))


def _spaced(heights: list[float], gap: float) -> list[float]:
    """Return the ascending `heights`, moved so that they are at least `gap` apart and all below 1."""
    steps = gap * np.arange(len(heights))
    lifted = np.maximum.accumulate(np.array(heights) - steps)
    return list(np.minimum(lifted, 1 - gap * (len(heights) - 0.5)) + steps)
