"""This module finds the points of two plans that run the same task under the same layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

from results.keys import as_text
from results.store.alignment import aligned
from results.store.identity import match_key, may_differ, must_match
from results.store.records import Point

Flat = dict[str, str]  # a config as text, by dotted key
Side = dict[str, Flat]  # the configs of one plan, by point


class Matching:
    """A Matching pairs the points of a plan A with the points of a plan B."""

    def __init__(self, a: Iterable[Point], b: Iterable[Point], ignore: Sequence[str] = ()) -> None:
        """Match the points, which may differ in the keys in `ignore` and in any key under those."""
        a, b = aligned(a, b)
        self._keys = {name: key for point in a + b for name, key in point.traits.keys.items()}
        self._ignored = ignore
        self._a = {point.id: as_text(point.config) for point in a}
        self._b = {point.id: as_text(point.config) for point in b}
        self._candidates = sorted(self._match())

    def partners(self, alike: Callable[[str, str], bool] = lambda ours, theirs: True) -> dict[str, str]:
        """Return the partner in B of each point of A that has one, in A's order. No point is used twice.

        Among equally near pairs, those that are `alike` come first.
        """
        found: dict[str, str] = {}
        free = set(self._b)
        for _, ours, theirs in sorted(self._candidates, key=lambda pair: (pair[0], not alike(*pair[1:]))):
            if ours not in found and theirs in free:
                free.remove(theirs)
                found[ours] = theirs
        return {point: found[point] for point in self._a if point in found}

    def nearest(self) -> dict[str, list[str]]:
        """Return for each point of A all the matching points of B that are most like it, in A's order."""
        found: dict[str, list[str]] = defaultdict(list)
        least: dict[str, int] = {}
        for distance, ours, theirs in self._candidates:
            least.setdefault(ours, distance)  # the candidates are sorted by distance
            if distance == least[ours]:
                found[ours].append(theirs)
        return {point: found[point] for point in self._a if point in found}

    def differences(self, pairs: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
        """Return the keys in which these pairs of points differ, with A's values and B's."""
        values: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for a, b in pairs:
            ours, theirs = self._a[a], self._b[b]
            for key in _differing(ours, theirs):
                values[key][0].add(ours.get(key, "unset"))
                values[key][1].add(theirs.get(key, "unset"))
        return {key: (", ".join(sorted(a)), ", ".join(sorted(b))) for key, (a, b) in values.items() if a != b}

    def notable(self, pairs: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
        """Return the `differences` of these pairs in the keys that are not ignored."""
        return {key: sides for key, sides in self.differences(pairs).items() if not self.ignores(key)}

    def obstacles(self) -> list[str]:
        """Return the keys that keep A's first point from matching the point of B that is most like it."""
        ours = next(iter(self._a.values()))
        by_point = []
        for theirs in self._b.values():
            in_both = [key for key in _differing(ours, theirs) if key in ours and key in theirs]
            keys = [key for key in in_both if not self.ignores(key)]
            by_point.append([key for key in keys if self._identifies(key)] or keys)
        return min(by_point, key=len)

    def ignores(self, key: str) -> bool:
        return may_differ(key, self._keys, self._ignored)

    def _identifies(self, key: str) -> bool:
        return must_match(key, self._keys, self._ignored)

    def _match(self) -> Iterator[tuple[int, str, str]]:
        """Yield each pair of points that could match, preceded by the number of keys in which they differ."""
        family = [key for key in ("workload.name", "model.name") if self._identifies(key)]
        for a, b in _buckets(self._a, self._b, family):
            # A key of a user's workload or of a diffusers config may exist on one side only.
            known = _keys(a) & _keys(b)
            for same_a, same_b in _buckets(a, b, sorted(filter(self._identifies, known))):
                yield from self._agreeing(same_a, same_b)

    def _agreeing(self, a: Side, b: Side) -> Iterator[tuple[int, str, str]]:
        """Among points of one task and layout, yield the pairs that also agree in any key that was swept."""
        swept = _varying(a) | _varying(b)
        binding = {key for key in swept if not self.ignores(key)}
        # Grouping by the keys that every point has saves comparing all pairs.
        for same_a, same_b in _buckets(a, b, sorted(binding.intersection(*a.values(), *b.values()))):
            for (our_id, ours), (their_id, theirs) in product(same_a.items(), same_b.items()):
                differing = {key for key in swept if ours.get(key) != theirs.get(key)}
                if not differing & binding & ours.keys() & theirs.keys():
                    yield len(differing), our_id, their_id


def _buckets(a: Side, b: Side, keys: Sequence[str]) -> list[tuple[Side, Side]]:
    """Group the points by their values of `keys`, and return the groups that have points of both plans."""
    buckets: dict[tuple[str | None, ...], tuple[Side, Side]] = defaultdict(lambda: ({}, {}))
    for index, side in enumerate((a, b)):
        for point, flat in side.items():
            buckets[match_key(flat, keys)][index][point] = flat
    return [sides for sides in buckets.values() if all(sides)]


def _keys(side: Side) -> set[str]:
    return {key for flat in side.values() for key in flat}


def _varying(side: Side) -> set[str]:
    if len(side) == 1:
        return set()
    return {key for key in _keys(side) if len({flat.get(key) for flat in side.values()}) > 1}


def _differing(a: Flat, b: Flat) -> list[str]:
    return [key for key in a | b if a.get(key) != b.get(key)]
