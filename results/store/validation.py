"""This module checks that stored records are consistent. Each check raises one of the `INVALID` errors."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from results.columns import Scope, of_scope
from results.store.records import Cell, Count, Ending, JobRecord, Plan, Point, RankRecord, Seconds, Status

INVALID = (ValueError, msgspec.ValidationError, RecursionError)

_Ranks = Annotated[int, Meta(ge=1)]
_Figure = Annotated[float, Meta(ge=0, le=1e30)]


class _Labels(TypedDict):
    workload: Cell
    parallel: str
    n_gpus: _Ranks


class _BareConfig(TypedDict):
    n_gpus: _Ranks


class _Config(_BareConfig):
    parallel: dict[str, Cell]
    workload: dict[str, Any]
    launcher: dict[str, Any]


class _ForecastLauncher(TypedDict):
    headroom_gib: _Figure | None


_Forecast = msgspec.defstruct("Forecast", [(c.name, c.type | None, None) for c in of_scope(Scope.FORECAST)])


class _FinishedForecast(TypedDict):
    forecast_latency_s: Annotated[float, Meta(ge=1e-12, le=1e12)]


class _Check(TypedDict):
    section: str
    check: str
    status: str
    tflops: NotRequired[_Figure | None]
    bytes_per_s: NotRequired[_Figure | None]
    latency_s: NotRequired[Seconds | None]
    blocking_s: NotRequired[Seconds | None]
    overlapped_s: NotRequired[Seconds | None]
    group_ranks: NotRequired[_Ranks | None]
    together_s: NotRequired[Seconds | None]
    alone_s: NotRequired[Seconds | None]
    message_bytes: NotRequired[Count | None]


def check_plan(plan: Plan) -> None:
    baselines = {point.id: point.baseline for point in plan.points}
    references = {p.id for p in plan.points if p.reference == p.baseline == p.id}
    if len(baselines) < len(plan.points):
        raise ValueError("two points have the same id")
    for point in plan.points:
        try:
            if plan.directory:  # the planner always gives one
                _check_point(point, plan.forecast)
            else:  # a program built the plan, and its points need only their size
                msgspec.convert(point.config, _BareConfig)
            if point.baseline is not None and baselines.get(point.baseline) != point.baseline:
                raise ValueError(f"the plan has no baseline {point.baseline!r}")
            if point.reference is not None and point.reference not in references:
                raise ValueError(f"the plan has no reference {point.reference!r}")
        except INVALID as error:
            raise ValueError(f"point {point.id}: {error}") from None


def _check_point(point: Point, forecast: bool) -> None:
    msgspec.convert(point.labels, dict[str, Cell])
    if msgspec.convert(point.labels, _Labels)["n_gpus"] != msgspec.convert(point.config, _Config)["n_gpus"]:
        raise ValueError("its labels and its config differ in n_gpus")
    if point.forecast != forecast:
        raise ValueError("forecasts and measured points are mixed")
    if forecast:
        msgspec.convert(point.config["launcher"], _ForecastLauncher)


def check_record(record: RankRecord, rank: int) -> None:
    if record.rank != rank:
        raise ValueError(f"it is the record of rank {record.rank}")
    if record.status == Status.PENDING:
        raise ValueError("a rank that wrote a record is not pending")


def check_figures(record: RankRecord, point: Point) -> None:
    """Check that a record has the columns and tables that the point's traits promise."""
    if point.forecast:
        msgspec.convert(record.columns, _Forecast)
    if point.forecast and record.status == Status.OK:
        msgspec.convert(record.columns, _FinishedForecast)
    if point.traits.checks_table:
        msgspec.convert(record.tables.get(point.traits.checks_table, []), list[_Check])


def check_ending(ending: Ending) -> None:
    if ending.status in (Status.OK, Status.PENDING, Status.RUNNING):
        raise ValueError(f"no point is stopped as {ending.status}")


def check_job(job: JobRecord, name: str, points: set[str]) -> None:
    if job.name != name:
        raise ValueError(f"it is the record of job {job.name!r}")
    if unknown := {point for task in job.tasks for point in task} - points:
        raise ValueError(f"the plan has no point {min(unknown)!r}")
