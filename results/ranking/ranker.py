"""This module orders rows, measured or forecast, tells a win from a tie, and finds Pareto fronts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from results.columns import COST, Row
from results.store.records import Status
from results.store.traits import Objective
from results.tables.rows import has_lossy_layout, is_forecast, number, ranks, why_untimed

T = TypeVar("T")

# A row competes only with others of its kind. Any other kind of row cannot win.
KINDS = ("exact", "lossy", "unchecked")
MIXED_CODE = "of mixed code"
BOUND = "no_sync bound"  # it shows what a layout would gain if sending were free
TOO_LARGE = "too large"  # it is forecast not to fit its GPU
UNCORRECTED = "not corrected"  # the forecast's other points are corrected, so `learn` must run again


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
    """Return whether the row exchanges nothing between its ranks, and so only bounds a layout's speedup."""
    return row.get("parallel.sync_mode") == "no_sync" and has_lossy_layout(row)


def latency(row: Row) -> float:
    return number(row, "latency_s")


def interval(row: Row) -> tuple[float, float]:
    """Return the interval of a measured latency, or the best and the worst case of a forecast."""
    return number(row, "latency_low_s"), number(row, "latency_high_s")


class Score(NamedTuple):
    """A Score is the figure that a row is ranked by, with the ends of its interval. The lowest wins."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Ranker:
    """A Ranker orders rows by their latency, or else by a program's objective or by their cost."""

    objective: Objective | None = None
    by_cost: bool = False  # in GPU-seconds per sample

    def score(self, row: Row) -> Score:
        """Return the row's score, which is infinite if it lacks the objective."""
        if self.objective is None:
            scale = number(row, COST.name) / latency(row) if self.by_cost and latency(row) else 1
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
        """Return whether the row's whole interval is better than the other's. If neither is, they tie."""
        return self.score(row).high < self.score(other).low

    def could_win(self, rows: Iterable[Row]) -> list[Row]:
        """Return the rows that no other beats."""
        rows = list(rows)
        surest = min(rows, key=lambda row: self.score(row).high)
        return [row for row in rows if not self.beats(surest, row)]


def pareto_front(things: Iterable[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """Return the things that no other beats in both costs, sorted by the first. Of equals, keep the first."""
    known = [thing for thing in things if not any(map(math.isnan, costs(thing)))]
    kept: list[T] = []
    for thing in sorted(known, key=costs):
        if not kept or costs(thing)[1] < costs(kept[-1])[1]:
            kept.append(thing)
    return kept
