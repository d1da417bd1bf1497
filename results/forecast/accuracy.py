"""This module measures how well a forecast predicted a real sweep.

An error is forecast / measured − 1. A figure is None if it cannot be judged.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from results.columns import Row
from results.forecast import real_sweep
from results.keys import assignments
from results.ranking.ranker import KINDS, interval, kind, latency
from results.ranking.tasks import task_groups
from results.store.records import Status
from results.store.state import UNFINISHED, State
from results.tables.merge import Merge
from results.tables.rows import number, ranks, why_untimed

_NOT_RUN = (*UNFINISHED, Status.SKIPPED, Status.CANCELLED)


@dataclass(frozen=True)
class Trial:
    """A Trial pairs the forecast row of one point with its measured row."""

    forecast: Row
    measured: Row
    nodes: int | None = None  # how many it ran on

    @property
    def ranks(self) -> int:
        return ranks(self.measured)

    @property
    def untimed(self) -> str:
        """Return the reason why the two latencies cannot be compared, or an empty string if there is none."""
        if not self._both_ok:
            return ""
        if untimed := why_untimed(self.measured):
            return untimed
        if self.measured.get("device") != self.forecast.get("device"):
            return "other device"
        if self.nodes and self.forecast.get("forecast_nodes") not in (None, self.nodes):
            return "other nodes"
        return "given" if self.forecast.get("forecast_given") else ""

    @property
    def comparable(self) -> bool:
        """Return whether the point ran on the kind of hardware that the forecast assumed."""
        return self._both_ok and self.untimed in ("", "given")

    @property
    def latency_error(self) -> float | None:
        return None if self.untimed else self._error("latency_s")

    @property
    def inside(self) -> bool | None:
        """Return whether the measured latency lies in the forecast's range."""
        low, high = interval(self.forecast)
        if self.latency_error is None or low == high:
            return None
        return low <= latency(self.measured) <= high

    @property
    def half_width(self) -> float:
        """Return half the width of the forecast's range, as a share of its latency: 0.2 means ±20%."""
        low, high = interval(self.forecast)
        return (high - low) / 2 / latency(self.forecast)

    @property
    def memory_error(self) -> float | None:
        return self._error("peak_memory_bytes")

    @property
    def same_bytes(self) -> bool | None:
        ours, theirs = self.forecast.get("sent_bytes"), self.measured.get("sent_bytes")
        return ours == theirs if self._both_ok and None not in (ours, theirs) else None

    @property
    def fit_held(self) -> bool | None:
        """Return whether the forecast was right about the point fitting into memory."""
        fits, status = self.forecast.get("forecast_fits"), self.measured["status"]
        if fits is None or status not in (Status.OK, Status.OOM):
            return None
        return fits == (status == Status.OK)

    @property
    def _both_ok(self) -> bool:
        return self.forecast["status"] == self.measured["status"] == Status.OK

    def _error(self, column: str) -> float | None:
        error = number(self.forecast, column) / (number(self.measured, column) or math.nan) - 1
        return error if self._both_ok and math.isfinite(error) else None


@dataclass(frozen=True)
class FirstChoice:
    """A FirstChoice compares the layout that a forecast ranked first with the one that ran fastest."""

    task: str
    ranks: int
    kind: str  # `all`, and also `exact` and `lossy` if both kinds ran
    rivals: int
    chosen: Trial
    best: Trial

    @property
    def slowdown(self) -> float:
        """Return how much slower the choice ran than the best, as a share. It is infinite if it failed."""
        return _took(self.chosen) / _took(self.best) - 1


@dataclass(frozen=True)
class Score:
    """A Score sums up the latency errors of some trials. Its last two fields are None without ranges."""

    points: int
    median_error: float  # absolute
    inside: float | None  # the share of measured latencies that lie in their ranges
    median_half_width: float | None


def score(trials: Iterable[Trial]) -> Score | None:
    """Return the score of the trials on several ranks. A one-rank forecast is nearly a measurement."""
    trials = [trial for trial in trials if trial.ranks > 1]
    errors = _judged(trial.latency_error for trial in trials)
    if not errors:
        return None
    ranged = [trial for trial in trials if trial.inside is not None]
    return Score(
        len(errors),
        statistics.median(map(abs, errors)),
        statistics.mean(bool(trial.inside) for trial in ranged) if ranged else None,
        statistics.median(trial.half_width for trial in ranged) if ranged else None,
    )


class Accuracy:
    """An Accuracy matches the points of a forecast with those of a real sweep, and compares them."""

    def __init__(self, forecast: Merge, measured: Merge, ignore: Sequence[str] = ()) -> None:
        """Match the points, which may differ in the keys in `ignore` and in any key under those."""
        self.forecast, self.measured = forecast, measured
        self.matching = real_sweep.match(measured.points.values(), forecast, ignore)
        self.matched = [
            Trial(forecast.rows[theirs], measured.rows[ours], _nodes(measured.states[ours]))
            for ours, forecasts in self.matching.nearest().items()
            for theirs in forecasts
        ]
        self.trials = [
            trial
            for trial in self.matched
            if trial.forecast["status"] not in _NOT_RUN and trial.measured["status"] not in _NOT_RUN
        ]

    @property
    def memory_errors(self) -> list[float]:
        return _judged(trial.memory_error for trial in self.trials)

    @property
    def largest_memory_error(self) -> float | None:
        """Return the largest of the absolute memory errors."""
        return max(map(abs, self.memory_errors), default=None)

    def first_choices(self) -> list[FirstChoice]:
        """Return the forecast's first choice for each task and each number of ranks above one.

        Rows on shared devices have no order to predict, and rows that it learned from prove nothing.
        """
        forecast, measured = _titles(self.forecast), _titles(self.measured)
        rivals: dict[tuple[str, int], list[Trial]] = defaultdict(list)
        for trial in self.trials:
            if trial.ranks > 1 and not why_untimed(trial.measured) and trial.untimed != "given":
                # Either side may tell tasks apart by a key that the other lacks, such as the link.
                parts = forecast[str(trial.forecast["point"])] + measured[str(trial.measured["point"])]
                rivals[", ".join(dict.fromkeys(parts)), trial.ranks].append(trial)
        choices: list[FirstChoice] = []
        for (task, count), trials in rivals.items():
            choices += _choices(task, count, trials)
        return choices


def _choices(task: str, ranks: int, trials: list[Trial]) -> Iterator[FirstChoice]:
    exact = [trial for trial in trials if trial.measured["exact"]]
    lossy = [trial for trial in trials if not trial.measured["exact"]]
    by_kind = {"all": trials}
    if exact and lossy:
        by_kind |= {"exact": exact, "lossy": lossy}
    for name, rivals in by_kind.items():
        fitting = [trial for trial in rivals if kind(trial.forecast) in KINDS]
        best = min(rivals, key=_took)
        if len(rivals) > 1 and fitting and math.isfinite(_took(best)):
            chosen = min(fitting, key=lambda trial: (latency(trial.forecast), _took(trial)))
            yield FirstChoice(task, ranks, name, len(rivals), chosen, best)


def _nodes(state: State) -> int:
    return len({record.host for record in state.records})


def _took(trial: Trial) -> float:
    return latency(trial.measured) if trial.measured["status"] == Status.OK else math.inf


def _titles(merge: Merge) -> dict[str, list[str]]:
    """Return for each point the parts of its task's title."""
    titles: dict[str, list[str]] = {}
    for group in task_groups(merge):
        keys = [assignments({key: value}) for key, value in group.keys.items()]
        parts = list(filter(None, [group.name, *keys, group.version_title]))
        titles |= {str(row["point"]): parts for row in group.rows}
    return titles


def _judged(errors: Iterable[float | None]) -> list[float]:
    return [error for error in errors if error is not None]
