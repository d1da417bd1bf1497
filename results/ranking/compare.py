"""This module compares the points of a sweep with the same points in one or more earlier sweeps."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from results.columns import Row
from results.ranking import spread
from results.ranking.matching import Matching
from results.ranking.ranker import Ranker, interval, latency
from results.store import code
from results.store.records import Status
from results.tables.history import Sweep
from results.tables.rows import number, why_untimed

THRESHOLD = 0.05  # by default, a point may be this much slower without being a regression

_BEYOND_NOISE = 2  # a change by this factor counts even if a row was timed only once


class Outcome(StrEnum):
    SLOWER = "slower"
    BROKEN = "broken"
    UNSURE = "unsure"
    FASTER = "faster"
    SAME = "same"
    FIXED = "fixed"
    SHARED = "shared"
    EMULATED = "emulated"
    OTHER_SOURCE = "other source"
    NOT_JUDGED = "not judged"


REGRESSIONS = (Outcome.SLOWER, Outcome.BROKEN)


@dataclass(frozen=True)
class Pair:
    """A pair holds a point's row in the new sweep (`b`), and the earlier rows that it is judged against."""

    earlier: list[Row]  # the oldest first. Either all are ok, or none is
    b: Row
    source: Sweep  # the sweep that has the last of the earlier rows
    ranked: bool = True  # whether the point's latency is a result
    margin: float | None = None  # the factor by which noise may move its latency, given enough earlier rows

    @cached_property
    def a(self) -> Row:
        """Return the last earlier row, with the median latency of all of them.

        Without a margin, its interval spans the intervals of all the earlier rows.
        """
        if not self.latencies:
            return self.earlier[-1]
        median = statistics.median(self.latencies)
        lows, highs = zip(*(interval(row) for row in self.earlier if _is_timed(row)), strict=True)
        low, high = (median, median) if self.margin else (min(lows), max(highs))
        return self.earlier[-1] | {"latency_s": median, "latency_low_s": low, "latency_high_s": high}

    @cached_property
    def latencies(self) -> list[float]:
        return [latency(row) for row in self.earlier if _is_timed(row)]

    def median(self, column: str) -> float:
        """Return the median of a column over the earlier rows, or NaN if none has a number in it."""
        values = [number(row, column) for row in self.earlier]
        values = [value for value in values if not math.isnan(value)]
        return statistics.median(values) if values else math.nan

    @property
    def ratio(self) -> float | None:
        """Return the new latency divided by the old one, if the two can be compared."""
        if _is_timed(self.a) and _is_timed(self.b) and self.same_source:
            return latency(self.b) / latency(self.a)
        return None

    @property
    def ratio_interval(self) -> tuple[float, float] | None:
        """Return the least and the greatest ratio that noise allows, if the noise is known."""
        if self.ratio is None or self.noise_unknown:
            return None
        old_low, old_high = interval(self.a)
        new_low, new_high = interval(self.b)
        margin = self.margin or 1
        return min(new_low / old_high, self.ratio / margin), max(new_high / old_low, self.ratio * margin)

    @property
    def same_source(self) -> bool:
        """Return whether both latencies were read in the same way, such as both from a program's output."""
        return self.a.get("latency_source") == self.b.get("latency_source")

    @property
    def noise_unknown(self) -> bool:
        """Return whether a row was timed only once, and there are too few earlier rows to make up for it."""
        return self.margin is None and 1 in (self.a.get("repeats"), self.b.get("repeats"))

    def outcome(self, threshold: float) -> Outcome:
        if self.a["status"] != Status.OK:
            return Outcome.FIXED if self.b["status"] == Status.OK else Outcome.NOT_JUDGED
        if self.b["status"] != Status.OK:
            return Outcome.BROKEN
        untimed = why_untimed(self.a) or why_untimed(self.b)
        if untimed:
            return Outcome(untimed)
        if not self.same_source:
            return Outcome.OTHER_SOURCE
        if self.ratio is None or not self.ranked:
            return Outcome.NOT_JUDGED
        if 1 / (1 + threshold) <= self.ratio <= 1 + threshold:
            return Outcome.SAME
        margin = _BEYOND_NOISE if self.noise_unknown else self.margin or 1
        if self.ratio >= margin and Ranker().beats(self.a, self.b):
            return Outcome.SLOWER
        if self.ratio <= 1 / margin and Ranker().beats(self.b, self.a):
            return Outcome.FASTER
        return Outcome.UNSURE


class Matcher:
    """A matcher finds the points of other sweeps in one sweep. It matches each distinct plan only once."""

    def __init__(self, target: Sweep, ignore: Sequence[str] = ()) -> None:
        self.target = target
        self._ignore = ignore
        self._matchings: dict[str, Matching] = {}

    def matching(self, sweep: Sweep) -> Matching:
        if sweep.plan_key not in self._matchings:
            points = sweep.folder.plan.points, self.target.folder.plan.points
            self._matchings[sweep.plan_key] = Matching(*points, self._ignore)
        return self._matchings[sweep.plan_key]

    def partners(self, sweep: Sweep) -> dict[str, str]:
        """Return the id in the target of each point of `sweep` that has a match there."""

        def same_device(point: str, partner: str) -> bool:
            # A merged sweep may hold a point once for each kind of device.
            return sweep.rows[point].get("device") == self.target.rows[partner].get("device")

        return self.matching(sweep).partners(same_device)


class Comparison:
    """A comparison pairs each point of a new sweep with its rows in the old sweeps, given oldest first.

    Points match even if they differ in a key of `ignore`, or in any key under it.
    """

    def __init__(self, old: Sequence[Sweep], new: Sweep, ignore: Sequence[str] = ()) -> None:
        self.old = old
        self.new = new
        matcher = Matcher(new, ignore)
        histories: dict[str, list[tuple[Sweep, Row]]] = defaultdict(list)
        for sweep in old:
            for point, partner in matcher.partners(sweep).items():
                histories[partner].append((sweep, sweep.rows[point]))
        points = new.folder.plan.points
        self.pairs = _with_margins(
            [
                _pair(histories[point.id], new.rows[point.id], point.traits.ranked)
                for point in points
                if point.id in histories
            ]
        )
        self.only_new = [point.id for point in points if point.id not in histories]

        # Lists of points and configs cannot be averaged, so they come from the last sweep that was of use.
        sources = {id(pair.source) for pair in self.pairs if pair.a["status"] == Status.OK}
        self.latest = next((sweep for sweep in reversed(old) if id(sweep) in sources), old[-1])
        self.matching = matcher.matching(self.latest)
        self.partners = matcher.partners(self.latest)
        self.only_old = [point for point in self.latest.rows if point not in self.partners]
        self.a = self.latest.merge
        self.b = new.merge

    def environment_differences(self) -> dict[str, tuple[str, str]]:
        """Return the devices, versions and source files that differ from those of the latest old sweep."""
        before, after = self.latest.environment, self.new.environment
        found = {}
        for name in before | after:
            if before.get(name) != after.get(name):
                found[name] = before.get(name, ""), after.get(name, "")
        old_codes = [self.a.states[point].code for point in self.partners]
        new_codes = [self.b.states[point].code for point in self.partners.values()]
        edited: set[str] = set()
        for old_code, new_code in zip(old_codes, new_codes, strict=True):
            edited.update(code.differing(old_code, new_code))
        before, after = code.combined(old_codes), code.combined(new_codes)
        return found | {f"contents of {name}": (before[name], after[name]) for name in sorted(edited)}

    def config_differences(self) -> dict[str, tuple[str, str]]:
        """Return the config keys in which matched points differ from those of the latest old sweep."""
        return self.matching.differences(self.partners.items())


def _pair(history: list[tuple[Sweep, Row]], new: Row, ranked: bool) -> Pair:
    """Pair a new row with the earlier rows that are most like it.

    Each preference narrows the history unless no row meets it. So a night on which the point failed, or ran
    on another kind of device, does not distort its median.
    """
    preferences: list[Callable[[Row], bool]] = [
        lambda row: row["status"] == Status.OK,
        lambda row: not why_untimed(row),
        lambda row: row.get("latency_source") == new.get("latency_source"),
        lambda row: row.get("device") == new.get("device"),
    ]
    for is_preferred in preferences:
        history = [(sweep, row) for sweep, row in history if is_preferred(row)] or history
    source, _ = history[-1]
    return Pair([row for _, row in history], new, source, ranked)


def _with_margins(pairs: list[Pair]) -> list[Pair]:
    """Give a margin to each pair that has enough earlier latencies."""
    histories = {}
    for index, pair in enumerate(pairs):
        if pair.ranked and not why_untimed(pair.a) and len(pair.latencies) >= spread.FEWEST_SWEEPS:
            histories[index] = pair.latencies
    margins = dict(zip(histories, spread.margins(list(histories.values())), strict=True))
    return [replace(pair, margin=margins.get(index)) for index, pair in enumerate(pairs)]


def _is_timed(row: Row) -> bool:
    return row["status"] == Status.OK and bool(row.get("latency_low_s"))
