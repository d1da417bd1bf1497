"""This module holds everything that differs between showing a measured sweep and showing a forecast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from results import units
from results.columns import Row
from results.display import columns, forecast_columns
from results.display.fitting import Cells
from results.forecast import notes, real_sweep
from results.tables.merge import Merge


@dataclass(frozen=True)
class View:
    """A View has the titles, the table and the notes with which one kind of sweep is shown."""

    title: str
    verdict_title: str
    table: Callable[[Merge], list[Cells]]
    numbers: Mapping[str, str]  # the column of results.csv behind each heading that stands for a number
    spare: Sequence[str]  # the headings that are dropped, in this order, if the table is too wide
    detachable: Callable[[Sequence[Row]], Sequence[str]]  # the headings that then move to a second table
    legend: Callable[[Sequence[Row]], list[str]]  # the lines under the table
    preface: Callable[[Sequence[Row]], list[str]] = lambda rows: []  # the lines over the table
    next_command: Callable[[Merge], str] = lambda merge: ""
    progress: Callable[[Row], str] = lambda row: units.seconds(row.get("latency_s"))  # when a point ends


MEASURED = View(
    title="Sweep",
    verdict_title="Verdict",
    table=columns.table,
    numbers=columns.NUMBERS,
    spare=("sent", "interval"),
    detachable=columns.quality_headings,
    legend=columns.legend,
)
FORECAST = View(
    title="Forecast",
    verdict_title="Forecast verdict",
    table=forecast_columns.table,
    numbers=forecast_columns.NUMBERS,
    spare=("sent",),
    detachable=lambda rows: (columns.LOSSY, "compute", "bubble", "comm", "sent", "note"),
    legend=notes.legend,
    preface=notes.preface,
    next_command=real_sweep.command,
    progress=forecast_columns.progress,
)


def view_of(merge: Merge) -> View:
    return FORECAST if merge.folder.plan.forecast else MEASURED
