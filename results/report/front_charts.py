"""The fronts of one work: latency against GPU-seconds, and latency against quality."""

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

Spot = Callable[[Option], tuple[float, float]]


@dataclass(frozen=True)
class Front:
    chart: Chart
    options: list[Option]  # those on it, the fastest first


def fronts(options: Sequence[Option]) -> list[Front]:
    sound = [one for one in options if one.eligible and one.kind != TOO_LARGE and one.latency_s > 0]
    return [one for one in (_cost(sound), _quality(sound)) if one] if len(sound) > 1 else []


def _cost(options: list[Option]) -> Front:
    """Lossy rows have a front of their own, as each must first meet a limit of quality."""

    def spot(option: Option) -> tuple[float, float]:
        return option.latency_s, option.gpu_seconds

    exact = pareto_front((option for option in options if not option.lossy), spot)
    lossy = [option for option in pareto_front(options, spot) if option.lossy]
    axes = _axes(options, spot, "Latency against cost", "GPU-seconds a sample")
    _scale(axes.yaxis, axes.set_yscale, [option.gpu_seconds for option in options], units.rate)
    for line, colour in ((exact, _EXACT), (lossy, _LOSSY)):
        _steps(axes, [spot(option) for option in line], colour)
    caption = "A named row is beaten in both time and cost by no other; an exact one, by no other exact row."
    return _finish(axes, exact + lossy, spot, "cost", caption)


def _quality(options: list[Option]) -> Front | None:
    """Exact rows lie on a line above the rest: what they lose is rounding."""
    lossy = [
        one for one in options if one.lossy and not (one.random_weights or math.isnan(one.worst_psnr_db))
    ]
    if not lossy:
        return None
    finite = [one.worst_psnr_db for one in lossy if one.worst_psnr_db < math.inf] or [50.0]
    gap = max(0.15 * (max(finite) - min(finite)), 1.0)
    top = max(finite) + gap

    def spot(option: Option) -> tuple[float, float]:
        return option.latency_s, min(option.worst_psnr_db, top) if option.lossy else top

    shown = [*(one for one in options if not one.lossy), *lossy]
    best = pareto_front(shown, lambda option: (option.latency_s, -spot(option)[1]))
    axes = _axes(shown, spot, "Latency against quality", "PSNR of the worst picture")
    bottom = min(finite) - gap
    ticks = [tick for tick in MaxNLocator(6).tick_values(bottom, top) if bottom < tick < top - gap / 2]
    axes.set_yticks([*ticks, top], [*(f"{tick:g} dB" for tick in ticks), "no loss"])
    axes.set_ylim(bottom, top + gap / 2)
    _steps(axes, [spot(option) for option in best], GREY)
    caption = "A named row is beaten in both time and quality by no other. Quality is against the reference."
    return _finish(axes, best, spot, "quality", caption)


def _axes(options: Sequence[Option], spot: Spot, title: str, ylabel: str) -> Axes:
    axes = Figure((WIDE, _HEIGHT)).subplots()
    size = 5 if len(options) > 40 else 7
    for lossy, label, style in ((False, "exact", "o"), (True, "lossy", "^")):
        if spots := [spot(option) for option in options if option.lossy == lossy]:
            axes.plot(
                *zip(*spots, strict=True),
                style,
                color=_colour(lossy),
                alpha=0.55,
                mew=0,
                ms=size,
                label=label,
            )
    _scale(axes.xaxis, axes.set_xscale, [option.latency_s for option in options], units.seconds)
    forecast = options[0].forecast
    axes.set(
        title=title + ", as forecast" * forecast, xlabel="forecast " * forecast + "latency", ylabel=ylabel
    )
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return axes


def _colour(lossy: bool) -> str:
    return _LOSSY if lossy else _EXACT


def _scale(
    axis: Axis, set_scale: Callable[[str], None], values: list[float], show: Callable[[float], str]
) -> None:
    if (span := max(values) / min(values)) > 8:
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
        axis.set_minor_formatter(NullFormatter())
    show_as(axis, show)


def _steps(axes: Axes, spots: list[tuple[float, float]], colour: str) -> None:
    if spots:
        axes.step(*zip(*spots, strict=True), where="post", color=colour, linewidth=1.5, zorder=1.5)


def _finish(axes: Axes, best: list[Option], spot: Spot, name: str, caption: str) -> Front:
    """Name rows in a column beside the chart, where no two names can collide however close the rows lie."""
    for option in best:
        axes.plot(*spot(option), "^" if option.lossy else "o", color=_colour(option.lossy), ms=8, mec=INK)
    ordered = sorted(best, key=lambda option: spot(option)[1])
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_NAMED)).round().astype(int)
    named = [ordered[place] for place in places]
    axes.autoscale_view()
    to_axes = axes.transData + axes.transAxes.inverted()
    heights = _apart([float(to_axes.transform(spot(option))[1]) for option in named], 1 / _MOST_NAMED)
    leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkB": 4, "relpos": (0, 0.5)}
    for option, height in zip(named, heights, strict=True):
        text = one_line(option.name.replace(" workload.", " "), 64)
        axes.annotate(text, spot(option), (1.02, height), "data", "axes fraction", leader, va="center")
    if len(named) < len(best):
        caption += f" {len(named)} of the {len(best)} are named here, and the table has them all."
    assert isinstance(axes.figure, Figure)
    return Front(finish(axes.figure, name, caption), sorted(best, key=lambda option: option.latency_s))


def _apart(heights: list[float], gap: float) -> list[float]:
    """Rising heights, moved to lie `gap` apart and below 1."""
    steps = gap * np.arange(len(heights))
    lifted = np.maximum.accumulate(np.array(heights) - steps)
    return list(np.minimum(lifted, 1 - gap * (len(heights) - 0.5)) + steps)
