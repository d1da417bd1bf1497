"""All that differs between showing measurements and showing a forecast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from results import columns, verdict
from results.forecast import columns as forecast_columns
from results.forecast import sequel
from results.forecast import verdict as forecast_verdict
from results.merge import Merge
from results.rows import Row
from results.work import Piece


@dataclass(frozen=True)
class Reading:
    title: str
    verdict_title: str
    table: Callable[[Merge], list[dict[str, str]]]
    numbers: Mapping[str, str]  # the column of `results.csv` behind each heading that stands for a number
    spare: Sequence[str]  # the headings that a narrow terminal gives up, in turn
    log_width: int  # what the table aims for in a log file
    contests: Callable[[Piece], list[verdict.Contest]]
    describe: Callable[[verdict.Choice, Sequence[str]], str]
    cautions: Callable[[Sequence[Row], int], list[str]]
    preface: Callable[[Sequence[Row]], list[str]] = lambda rows: []
    sequel: Callable[[Merge], str] = lambda merge: ""  # the command to run next


MEASURED = Reading(
    title="Sweep",
    verdict_title="Verdict",
    table=columns.table,
    numbers=columns.NUMBERS,
    spare=("sent", "interval"),
    log_width=100,
    contests=verdict.contests,
    describe=verdict.describe,
    cautions=verdict.cautions,
)
FORECAST = Reading(
    title="Forecast",
    verdict_title="Forecast verdict",
    table=forecast_columns.table,
    numbers=forecast_columns.NUMBERS,
    spare=("sent", "compute", "speedup", "bubble", "comm"),
    log_width=180,
    contests=forecast_verdict.contests,
    describe=forecast_verdict.describe,
    cautions=forecast_verdict.cautions,
    preface=forecast_verdict.preface,
    sequel=sequel.command,
)


def reading_of(merge: Merge) -> Reading:
    return FORECAST if merge.folder.plan.forecast else MEASURED
