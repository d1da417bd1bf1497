"""Two sweeps side by side: which points are the same, how their latency moved, and what else differs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product

from results.environment import environment
from results.keys import as_text
from results.merge import Merge
from results.rows import Row, number

Flat = dict[str, str]
Side = dict[str, Flat]  # by point

# The keys that say what is computed and how it is split. The rest say where, and how it is timed.
_IDENTITY = ("workload.*", "model.name", "model.transformer.*", "parallel.*", "n_gpus", "dtype")
_INCIDENTAL = (
    "workload.target",
    "workload.decode",
    "workload.revision",
    "workload.path",
    "workload.directory",
    "*._*",
)


@dataclass(frozen=True)
class Pair:
    a: Row
    b: Row

    @property
    def ratios(self) -> tuple[float, float, float] | None:
        """B's latency over A's, and the least and the most that their intervals allow."""
        a, b = self.a, self.b
        if not (a["status"] == b["status"] == "ok" and a["latency_low_s"]):
            return None
        return (
            number(b, "latency_s") / number(a, "latency_s"),
            number(b, "latency_low_s") / number(a, "latency_high_s"),
            number(b, "latency_high_s") / number(a, "latency_low_s"),
        )

    def outcome(self, threshold: float) -> str:
        if self.a["status"] != "ok":
            return "mended" if self.b["status"] == "ok" else ""
        if self.b["status"] != "ok":
            return "broken"
        if self.a.get("shared") or self.b.get("shared"):
            return "shared"
        if not self.ratios or self.a["workload"] == "probe":
            return ""
        ratio, low, high = self.ratios
        if ratio > 1 + threshold:
            return "slower" if low > 1 else "unsure"
        if ratio < 1 / (1 + threshold):
            return "faster" if high < 1 else "unsure"
        return "same"

    def regressed(self, threshold: float) -> bool:
        return self.outcome(threshold) in ("slower", "broken")


class Comparison:
    def __init__(self, a: Merge, b: Merge, ignore: Sequence[str] = ()) -> None:
        """Points may differ in the keys in `ignore`, and in any key under them, and still match."""
        self.a, self.b = a, b
        self._ignored = [*_INCIDENTAL, *ignore, *(f"{key}.*" for key in ignore)]
        self._a, self._b = ({p.id: as_text(p.config) for p in side.points.values()} for side in (a, b))
        partners = dict(self._match())
        self.pairs = [Pair(a.rows[point], b.rows[partners[point]]) for point in a.points if point in partners]
        self.only_a = [point for point in a.points if point not in partners]
        self.only_b = sorted(b.points.keys() - partners.values())

    def differences(self) -> dict[str, tuple[str, str]]:
        """What is not the same in A and B: of the environment, then of the matched points' configs."""
        here, there = environment(self.a), environment(self.b)
        found = {name: (here.get(name, ""), there.get(name, "")) for name in here | there}
        values: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for pair in self.pairs:
            ours, theirs = self._a[str(pair.a["point"])], self._b[str(pair.b["point"])]
            for key in _differing(ours, theirs):
                values[key][0].add(ours.get(key, "unset"))
                values[key][1].add(theirs.get(key, "unset"))
        found |= {key: (", ".join(sorted(a)), ", ".join(sorted(b))) for key, (a, b) in values.items()}
        return {name: sides for name, sides in found.items() if sides[0] != sides[1]}

    def obstacles(self) -> list[str]:
        """The keys that keep A's first point from matching the point of B that is most like it."""
        ours = next(iter(self._a.values()))
        apart = [[key for key in _differing(ours, b) if key in ours and key in b] for b in self._b.values()]
        return min(([key for key in keys if self._identifies(key)] or keys for keys in apart), key=len)

    def _identifies(self, key: str) -> bool:
        return _among(key, _IDENTITY) and not _among(key, self._ignored)

    def _match(self) -> Iterator[tuple[str, str]]:
        family = [key for key in ("workload.name", "model.name") if self._identifies(key)]
        for a, b in _buckets(self._a, self._b, family):
            # A key that one side has never heard of came with another release.
            known = _keys(a) & _keys(b)
            for same_a, same_b in _buckets(a, b, sorted(filter(self._identifies, known))):
                yield from self._pair_off(same_a, same_b)

    def _pair_off(self, a: Side, b: Side) -> Iterator[tuple[str, str]]:
        """Points of the same work and layout. What tells one side's apart, say `env`, must agree too."""
        telling = {
            key
            for side in (a, b)
            for key in _keys(side)
            if len({flat.get(key) for flat in side.values()}) > 1
        }
        candidates = []
        for ours, theirs in product(a, b):
            apart = telling.intersection(_differing(a[ours], b[theirs]))
            if all(_among(key, self._ignored) for key in apart & a[ours].keys() & b[theirs].keys()):
                candidates.append((len(apart), ours, theirs))
        free_a, free_b = set(a), set(b)
        for _, ours, theirs in sorted(candidates):
            if ours in free_a and theirs in free_b:
                free_a.remove(ours)
                free_b.remove(theirs)
                yield ours, theirs


def _buckets(a: Side, b: Side, keys: Sequence[str]) -> list[tuple[Side, Side]]:
    """The points that agree in `keys`, where both sides have some."""
    buckets: dict[tuple[str | None, ...], tuple[Side, Side]] = defaultdict(lambda: ({}, {}))
    for index, side in enumerate((a, b)):
        for point, flat in side.items():
            buckets[tuple(map(flat.get, keys))][index][point] = flat
    return [sides for sides in buckets.values() if all(sides)]


def _keys(side: Side) -> set[str]:
    return {key for flat in side.values() for key in flat}


def _differing(a: Flat, b: Flat) -> list[str]:
    return [key for key in a | b if a.get(key) != b.get(key)]


def _among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
