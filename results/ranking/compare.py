"""Two sweeps side by side: how the latency of the same points moved, and what else differs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from results.columns import Row
from results.ranking.matching import Matching
from results.ranking.ranker import Ranker
from results.store import code
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import number, why_untimed

_BEYOND_NOISE = 2  # the factor that counts as a change even if a row was timed once


@dataclass(frozen=True)
class Pair:
    a: Row
    b: Row
    ranked: bool = True  # whether their latency is a result

    @property
    def ratios(self) -> tuple[float, float, float] | None:
        """B's latency over A's, and the least and the most that their intervals allow."""
        a, b = self.a, self.b
        if not (
            a["status"] == b["status"] == Status.OK and a.get("latency_low_s") and b.get("latency_low_s")
        ):
            return None
        if not self.same_source:
            return None
        return (
            number(b, "latency_s") / number(a, "latency_s"),
            number(b, "latency_low_s") / number(a, "latency_high_s"),
            number(b, "latency_high_s") / number(a, "latency_low_s"),
        )

    @property
    def same_source(self) -> bool:
        """Whether both latencies were read in the same way. A program's own figure is not its wall time."""
        return self.a.get("latency_source") == self.b.get("latency_source")

    @property
    def timed_once(self) -> bool:
        """Whether a row has one repeat, and so no interval to tell a change from noise."""
        return 1 in (self.a.get("repeats"), self.b.get("repeats"))

    def outcome(self, threshold: float) -> str:
        if self.a["status"] != Status.OK:
            return "fixed" if self.b["status"] == Status.OK else ""
        if self.b["status"] != Status.OK:
            return "broken"
        if untimed := why_untimed(self.a) or why_untimed(self.b):
            return untimed
        if not self.same_source:
            return "other source"
        if not self.ratios or not self.ranked:
            return ""
        ratio, ranker = self.ratios[0], Ranker()
        may_be_noise = self.timed_once and 1 / _BEYOND_NOISE < ratio < _BEYOND_NOISE
        if ratio > 1 + threshold:
            return "slower" if ranker.beats(self.a, self.b) and not may_be_noise else "unsure"
        if ratio < 1 / (1 + threshold):
            return "faster" if ranker.beats(self.b, self.a) and not may_be_noise else "unsure"
        return "same"

    def regressed(self, threshold: float) -> bool:
        return self.outcome(threshold) in ("slower", "broken")


class Comparison:
    def __init__(self, a: Merge, b: Merge, ignore: Sequence[str] = ()) -> None:
        """Points may differ in the keys in `ignore`, and in any key under them, and still match."""
        self.a, self.b = a, b
        self.matching = Matching(a.points.values(), b.points.values(), ignore)
        # A merged sweep may hold a point once for each kind of device.
        self._partners = partners = self.matching.partners(
            lambda ours, theirs: a.rows[ours].get("device") == b.rows[theirs].get("device")
        )
        self.pairs = [
            Pair(a.rows[point], b.rows[partner], a.points[point].traits.ranked)
            for point, partner in partners.items()
        ]
        self.only_a = [point for point in a.points if point not in partners]
        self.only_b = sorted(b.points.keys() - partners.values())

    def differences(self) -> dict[str, tuple[str, str]]:
        """What is not the same in A and B: the environment, then the matched points' code and configs."""
        here, there = environment(self.a), environment(self.b)
        found = {name: (here.get(name, ""), there.get(name, "")) for name in here | there}
        found = {name: sides for name, sides in found.items() if sides[0] != sides[1]}
        return found | self._code() | self.matching.differences(self._partners.items())

    def _code(self) -> dict[str, tuple[str, str]]:
        pairs = [(self.a.states[a].code, self.b.states[b].code) for a, b in self._partners.items()]
        edited = sorted({name for ours, theirs in pairs for name in code.differing(ours, theirs)})
        here, there = (code.combined(pair[side] for pair in pairs) for side in (0, 1))
        return {f"contents of {name}": (here[name], there[name]) for name in edited}


def environment(merge: Merge) -> dict[str, str]:
    """Devices, hosts and versions. Where ranks differ, every value is listed."""
    found: dict[str, set[str]] = defaultdict(set)
    for state in merge.states.values():
        for record in state.records:
            for name, value in {
                "device name": record.device,
                "host": record.host,
                **record.environment,
                **record.conditions,
            }.items():
                if value:
                    found[name].add(value)
    return {name: ", ".join(sorted(values)) for name, values in found.items()}
