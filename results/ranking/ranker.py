"""Orders rows, measured or forecast, and tells a win from a tie."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from results.columns import Row
from results.store.records import Status
from results.store.traits import Objective
from results.tables.rows import has_lossy_layout, is_forecast, number, ranks, why_untimed

# A row competes only with others of its kind. Any other kind of row cannot win.
KINDS = ("exact", "lossy", "unchecked")
MIXED_CODE = "of mixed code"
BOUND = "no_sync bound"  # it exchanges nothing, to show what a layout would gain if sending were free
TOO_LARGE = "too large"  # it is forecast not to fit its GPU
UNCORRECTED = "not corrected"  # in a forecast whose other points are, so `learn` must be run again


def kind(row: Row) -> str:
    """Return one of `KINDS`, or else why the row cannot win."""
    if row.get("forecast_fits") is False:
        return TOO_LARGE
    if row["status"] != Status.OK:
        return str(row["status"])
    if row.get("mixed_code") is True:
        return MIXED_CODE
    if row.get("forecast_corrected") is False:
        return UNCORRECTED
    if untimed := why_untimed(row):
        return untimed
    if is_bound(row):
        return BOUND
    if not (row.get("checked") or is_forecast(row)):
        return "unchecked"
    return "lossy" if is_lossy(row) else "exact"


def is_lossy(row: Row) -> bool:
    return bool(row.get("lossy_methods"))


def is_bound(row: Row) -> bool:
    return row.get("parallel.sync_mode") == "no_sync" and has_lossy_layout(row)


def latency(row: Row) -> float:
    return number(row, "latency_s")


def interval(row: Row) -> tuple[float, float]:
    """Return the interval of a measured latency, or the best and the worst case of a forecast."""
    return number(row, "latency_low_s"), number(row, "latency_high_s")


class Score(NamedTuple):
    """What a row is ranked by, with the ends of its interval. The lowest wins."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Ranker:
    """Ranks rows by their latency, unless it has an objective or goes by cost."""

    objective: Objective | None = None
    by_cost: bool = False  # in GPU-seconds a sample

    def score(self, row: Row) -> Score:
        """Return the row's score, which is infinite if it lacks the objective."""
        if self.objective is None:
            scale = (
                number(row, "gpu_seconds_per_sample") / latency(row) if self.by_cost and latency(row) else 1
            )
            return Score(*(scale * seconds for seconds in (latency(row), *interval(row))))
        value, low, high = (number(row, name) for name in (self.objective.column, *Objective.INTERVAL))
        if math.isnan(value):
            return Score(math.inf, math.inf, math.inf)
        if math.isnan(low):  # it was measured under another objective
            low = high = value
        return Score(-value, -high, -low) if self.objective.maximise else Score(value, low, high)

    def order(self, row: Row) -> tuple[float, bool, int, float]:
        """Return a key to sort by. Among equals, an exact row comes first, and then one on fewer ranks."""
        return self.score(row).value, is_lossy(row), ranks(row), latency(row)

    def ranked(self, rows: Iterable[Row]) -> list[Row]:
        return sorted(rows, key=self.order)

    def beats(self, row: Row, other: Row) -> bool:
        """Whether the row's whole interval is better than the other's. If neither beats, they tie."""
        return self.score(row).high < self.score(other).low

    def could_win(self, rows: Iterable[Row]) -> list[Row]:
        """Return the rows that no other beats."""
        rows = list(rows)
        surest = min(rows, key=lambda row: self.score(row).high)
        return [row for row in rows if not self.beats(surest, row)]


T = TypeVar("T")


def pareto_front(things: Iterable[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """Those that no other beats in both costs, in order of the first. Of equals, the earliest stays."""
    kept: list[T] = []
    for thing in sorted((one for one in things if not any(map(math.isnan, costs(one)))), key=costs):
        if not kept or costs(thing)[1] < costs(kept[-1])[1]:
            kept.append(thing)
    return kept
