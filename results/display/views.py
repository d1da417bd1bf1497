"""All that differs between showing measurements and showing a forecast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from results import units
from results.columns import Row
from results.display import columns, forecast_columns
from results.forecast import notes, real_sweep
from results.tables.merge import Merge


@dataclass(frozen=True)
class View:
    title: str
    verdict_title: str
    table: Callable[[Merge], list[dict[str, str]]]
    numbers: Mapping[str, str]  # the column of `results.csv` behind each heading that stands for a number
    spare: Sequence[str]  # the headings that a narrow terminal gives up, in turn
    log_width: int  # what the table aims for in a log file
    legend: Callable[[Sequence[Row]], list[str]] = lambda rows: []
    preface: Callable[[Sequence[Row]], list[str]] = lambda rows: []
    next_command: Callable[[Merge], str] = lambda merge: ""
    progress: Callable[[Row], str] = lambda row: units.seconds(row.get("latency_s"))  # as a point ends


MEASURED = View(
    title="Sweep",
    verdict_title="Verdict",
    table=columns.table,
    numbers=columns.NUMBERS,
    spare=("sent", "interval", "ref. error", "SSIM"),
    log_width=100,
)
FORECAST = View(
    title="Forecast",
    verdict_title="Forecast verdict",
    table=forecast_columns.table,
    numbers=forecast_columns.NUMBERS,
    spare=("sent", "compute", "speedup", "bubble", "comm", "range"),
    log_width=180,
    legend=notes.legend,
    preface=notes.preface,
    next_command=real_sweep.command,
    progress=forecast_columns.progress,
)


def view_of(merge: Merge) -> View:
    return FORECAST if merge.folder.plan.forecast else MEASURED
