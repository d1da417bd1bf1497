"""This module writes the report of several sweeps: each point's latency over time, and what changed when."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from results import units
from results.ranking.compare import REGRESSIONS, THRESHOLD, Comparison
from results.ranking.ranker import interval, latency
from results.ranking.tasks import row_name
from results.ranking.trends import Cause, Change, Trend, start_time, trends
from results.report import drawing, redaction
from results.report.comparison import Summary
from results.report.drawing import GREY, PALETTE, Chart
from results.report.limits import Limits
from results.report.page import write_files
from results.store.records import Status
from results.store.state import NO_RESULT
from results.tables.history import Sweep, short_names
from results.tables.rows import why_untimed

_BASELINE_SWEEPS = 10  # the verdict judges the newest sweep against this many before it
_MOST_CHARTED = 200
_CHART_BYTES = 12_000_000
_MOST_CHANGES = 2000
_SIZE = (5.8, 2.2)  # inches
_LEAST_SPAN = 0.1  # the y axis reaches this share above and below the median, so that noise looks small

_LINE, _FAILED = PALETTE[0], PALETTE[4]
# A nightly job has a new commit almost every night, so a commit gets only a short tick.
_MARKS: dict[Cause, dict[str, Any]] = {
    Cause.COMMIT: {"ymax": 0.05, "colors": GREY, "linestyles": "solid"},
    Cause.VERSIONS: {"ymax": 1, "colors": PALETTE[1], "linestyles": "dashed"},
    Cause.DEVICE: {"ymax": 1, "colors": PALETTE[6], "linestyles": "dotted"},
}
_LEGEND = (
    "Each dot is a sweep, and the band is its confidence interval. A hollow dot ran on shared devices or "
    "emulation, and a red cross is a failure. A grey tick on the axis marks a new commit, a dashed orange "
    "line new versions, and a dotted purple line another device."
)


def write_trends(sweeps: Sequence[Sweep], problems: Sequence[str], out: Path) -> tuple[list[Path], list[str]]:
    """Write the report of measured sweeps, given oldest first. Return its files and its verdict."""
    limits = Limits()
    ranked = [trend for trend in trends(sweeps) if trend.point.traits.ranked]
    charted = limits.first(ranked, _MOST_CHARTED, "points")
    changes = [list(trend.changes(sweeps)) for trend in charted]
    dates = _dates(sweeps)
    with drawing.styled():
        wanted = zip(charted, _titles(charted), changes, strict=True)
        drawn = (_chart(trend, title, marks, dates) for trend, title, marks in wanted)
        charts = limits.within(drawn, _CHART_BYTES, lambda chart: len(chart.png), len(charted), "charts")

    by_sweep: dict[int, list[Change]] = defaultdict(list)
    for change in sorted(set().union(*changes)):
        by_sweep[change.sweep].append(change)
    newest_first = sorted(by_sweep.items(), reverse=True)
    verdict = _verdict(sweeps)
    files = {f"trend-{number}.png": chart for number, chart in enumerate(charts, 1)}
    facts = {
        "verdict_lines": verdict,
        "problems": problems,
        "names": short_names(sweeps),
        "dates": dates,
        "legend": _LEGEND,
        "charts": files,
        "changes": limits.first(newest_first, _MOST_CHANGES, "sweeps with changes"),
        "left_out": limits.summary,
    }
    out.mkdir(parents=True, exist_ok=True)
    templates = {"trends.html": "trends.html.jinja", "trends.md": "trends.md.jinja"}
    return write_files(out, templates, facts, files), verdict


def _verdict(sweeps: Sequence[Sweep]) -> list[str]:
    """Return what `compare` says of the newest sweep: its verdict, and a line for each regression."""
    # A dry run, or a sweep that is still queued, would otherwise hide the verdict on the last real one.
    started = [sweep for sweep in sweeps if _has_started(sweep)] or sweeps
    *old, new = started[-_BASELINE_SWEEPS - 1 :]
    name = short_names([*old, new])[-1]
    comparison = Comparison(old, new) if old else None
    if not comparison or not comparison.pairs:
        return [f"The newest sweep, {name}, shares no point with the sweeps just before it."]
    summary = Summary(comparison, THRESHOLD, gates=[], problems=[], shareable=True)
    against = (
        f"The newest sweep, {name}, was judged against the {units.counted(len(old), 'sweep')} before it."
    )
    regressions = [
        summary.explain(pair, outcome) for pair, outcome in summary.outcomes if outcome in REGRESSIONS
    ]
    return [f"{against} {summary.verdict()}", *regressions]


def _has_started(sweep: Sweep) -> bool:
    return any(row["status"] not in (Status.PENDING, Status.SKIPPED) for row in sweep.rows.values())


def _dates(sweeps: Sequence[Sweep]) -> list[str]:
    """Return the date of each sweep in UTC, with the time if the sweeps span only a few days."""
    times = [start_time(sweep) for sweep in sweeps]
    pattern = "%Y-%m-%d" if times[-1] - times[0] > timedelta(days=3) else "%Y-%m-%d %H:%M"
    return [time.strftime(pattern) for time in times]


def _titles(charted: Sequence[Trend]) -> list[str]:
    """Return the name of each trend's point, with only the labels that a report may show."""
    labels = {}
    titles = []
    for trend in charted:
        folder = trend.newest.folder
        if folder.path not in labels:
            labels[folder.path] = {point.id: point.labels for point in redaction.shown_points(folder.plan)}
        row = labels[folder.path][trend.point.id] | {"point": trend.point.id}
        task = ", ".join(str(row[key]) for key in ("workload", "model") if row.get(key))
        titles.append(f"{row_name(row, trend.newest.swept)} ({task})")
    return titles


def _chart(trend: Trend, title: str, changes: Sequence[Change], dates: Sequence[str]) -> Chart:
    # Fixed margins, because an automatic layout would draw each of these many charts twice.
    figure = Figure(_SIZE)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.11, 0.12, 0.86, 0.75))
    caption = f"{title}: {_draw_latencies(axes, trend)}"
    for cause, style in _MARKS.items():
        # A change happened between two sweeps, so its mark lies between them.
        places = sorted({change.sweep - 0.5 for change in changes if change.cause == cause})
        if places:
            axes.vlines(places, 0, linewidth=1.1, label=cause, transform=axes.get_xaxis_transform(), **style)
    ticks = np.unique(np.linspace(0, len(dates) - 1, 7)[1::2].round().astype(int))
    axes.set_xticks(ticks, [dates[tick] for tick in ticks])
    axes.set_xlim(-0.5 - len(dates) / 100, len(dates) * 1.01 - 0.5)
    axes.set_title(drawing.clipped(title), y=1)
    axes.grid(False, axis="x")
    return drawing.finish(figure, "trend", caption)


def _draw_latencies(axes: Axes, trend: Trend) -> str:
    """Draw a point's latencies, and mark the sweeps in which it failed. Return a sentence about them."""
    rows = dict(sorted(trend.rows.items()))
    ok = {index: row for index, row in rows.items() if row["status"] == Status.OK}
    failed = [index for index, row in rows.items() if row["status"] not in (Status.OK, *NO_RESULT)]
    if failed:
        top = [0.95] * len(failed)
        axes.plot(failed, top, "x", color=_FAILED, label="failed", transform=axes.get_xaxis_transform())
    if not ok:
        axes.set_yticks([])
        return "it was never ok."

    size = 4 if len(ok) < 60 else 2
    timed = {index: row for index, row in ok.items() if not why_untimed(row)}
    untimed = {index: row for index, row in ok.items() if why_untimed(row)}
    if timed:
        lows, highs = zip(*map(interval, timed.values()), strict=True)
        axes.fill_between(list(timed), lows, highs, color=_LINE, alpha=0.15, linewidth=0)
        latencies = list(map(latency, timed.values()))
        axes.plot(list(timed), latencies, "o-", color=_LINE, ms=size, linewidth=0.8, label="latency")
    if untimed:
        axes.plot(list(untimed), list(map(latency, untimed.values())), "o", color=GREY, ms=size, mfc="none")

    latencies = list(map(latency, (timed or untimed).values()))
    median = float(np.median(latencies))
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, median * (1 - _LEAST_SPAN)), max(high, median * (1 + _LEAST_SPAN)))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
    drawing.show_as(axes.yaxis, units.seconds)
    sentence = (
        f"it last took {units.seconds(latencies[-1])}, and its median over "
        f"{units.counted(len(latencies), 'sweep')} is {units.seconds(median)}."
    )
    if failed:
        sentence += f" It failed in {units.counted(len(failed), 'sweep')}."
    return sentence
