"""How well a forecast predicted a real sweep. An error is forecast / measured − 1; None is not judged."""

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
    """One point, as it was forecast and as it ran."""

    forecast: Row
    measured: Row
    nodes: int | None = None  # that it ran on

    @property
    def ranks(self) -> int:
        return ranks(self.measured)

    @property
    def untimed(self) -> str:
        """Why two latencies that both exist cannot be set against each other."""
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
        """Whether the measured latency is of what was forecast."""
        return self._both_ok and self.untimed in ("", "given")

    @property
    def latency_error(self) -> float | None:
        return None if self.untimed else self._error("latency_s")

    @property
    def inside(self) -> bool | None:
        """Whether the measured latency lies in the forecast's range."""
        low, high = interval(self.forecast)
        return None if self.latency_error is None or low == high else low <= latency(self.measured) <= high

    @property
    def half_width(self) -> float:
        """Of its range, as a share of its forecast: 0.2 is ±20%."""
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
        """Whether the point ran out of memory just when it was forecast not to fit."""
        fits, status = self.forecast.get("forecast_fits"), self.measured["status"]
        return (
            fits == (status == Status.OK) if fits is not None and status in (Status.OK, Status.OOM) else None
        )

    @property
    def _both_ok(self) -> bool:
        return self.forecast["status"] == self.measured["status"] == Status.OK

    def _error(self, column: str) -> float | None:
        error = number(self.forecast, column) / (number(self.measured, column) or math.nan) - 1
        return error if self._both_ok and math.isfinite(error) else None


@dataclass(frozen=True)
class FirstChoice:
    """Of the layouts that were both forecast and run: the forecast's first, and the one that ran fastest."""

    work: str
    ranks: int
    kind: str  # all; also exact and lossy, where both ran
    rivals: int
    chosen: Trial
    best: Trial

    @property
    def slowdown(self) -> float:
        """How much slower the choice ran than the best.

        0.05 is 5% slower than the best. A choice that did not run to the end is infinitely slow.
        """
        return _took(self.chosen) / _took(self.best) - 1


@dataclass(frozen=True)
class Score:
    """The latency figures of some trials that can be judged. The last two need ranges."""

    points: int
    median_error: float  # absolute
    inside: float | None  # the share of measured latencies that lie in their ranges
    median_half_width: float | None


def score(trials: Iterable[Trial]) -> Score | None:
    """One rank is left out, as its forecast is all but a measurement."""
    trials = [trial for trial in trials if trial.ranks > 1]
    if not (errors := _judged(trial.latency_error for trial in trials)):
        return None
    ranged = [trial for trial in trials if trial.inside is not None]
    return Score(
        len(errors),
        statistics.median(map(abs, errors)),
        statistics.mean(bool(trial.inside) for trial in ranged) if ranged else None,
        statistics.median(trial.half_width for trial in ranged) if ranged else None,
    )


class Accuracy:
    def __init__(self, forecast: Merge, measured: Merge, ignore: Sequence[str] = ()) -> None:
        """Points may differ in the keys in `ignore`, and in any key under them, and still match."""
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
        """The largest of the absolute memory errors."""
        return max(map(abs, self.memory_errors), default=None)

    def first_choices(self) -> list[FirstChoice]:
        """The forecast's first choices.

        For each work and number of ranks above one. Shared rows have no order to predict, and the
        forecast has seen the given ones.
        """
        forecast, measured = _titles(self.forecast), _titles(self.measured)
        fields: dict[tuple[str, int], list[Trial]] = defaultdict(list)
        for trial in self.trials:
            if trial.ranks > 1 and not why_untimed(trial.measured) and trial.untimed != "given":
                # Either side may tell works apart by a key that the other lacks, such as the link.
                parts = forecast[str(trial.forecast["point"])] + measured[str(trial.measured["point"])]
                fields[", ".join(dict.fromkeys(parts)), trial.ranks].append(trial)
        return [choice for (work, ranks), field in fields.items() for choice in _choices(work, ranks, field)]


def _choices(work: str, ranks: int, trials: list[Trial]) -> Iterator[FirstChoice]:
    exact = [trial for trial in trials if trial.measured["exact"]]
    lossy = [trial for trial in trials if not trial.measured["exact"]]
    apart = {"exact": exact, "lossy": lossy} if exact and lossy else {}
    for name, field in ({"all": trials} | apart).items():
        fitting = [trial for trial in field if kind(trial.forecast) in KINDS]
        best = min(field, key=_took)
        if len(field) > 1 and fitting and math.isfinite(_took(best)):
            chosen = min(fitting, key=lambda trial: (latency(trial.forecast), _took(trial)))
            yield FirstChoice(work, ranks, name, len(field), chosen, best)


def _nodes(state: State) -> int:
    return len({record.host for record in state.records})


def _took(trial: Trial) -> float:
    return latency(trial.measured) if trial.measured["status"] == Status.OK else math.inf


def _titles(merge: Merge) -> dict[str, list[str]]:
    """The parts of the title of each point's work."""
    return {
        str(row["point"]): list(
            filter(
                None, [group.name, *(assignments({k: v}) for k, v in group.keys.items()), group.version_title]
            )
        )
        for group in task_groups(merge)
        for row in group.rows
    }


def _judged(errors: Iterable[float | None]) -> list[float]:
    return [error for error in errors if error is not None]
