"""Which point of a task is plain enough to be its reference, and to check the others' outputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from results.keys import flatten, value_at
from results.store.records import Point
from results.store.traits import Key, declared


def plainness(config: Mapping[str, Any], keys: Mapping[str, Key]) -> int:
    """Return how far the methods of a flat config are from the plain ones. A reference has the least."""
    distance = 0
    for name, value in config.items():
        if (key := declared(keys, name)).plain and key.competes:
            distance += key.plain.index(value) if value in key.plain else len(key.plain)
    return distance


def controls(points: Sequence[Point]) -> dict[str, str]:
    """For each point with no lossy key, the one-rank point that its output must match, unless its baseline.

    That is the plainest with the same reference that agrees with it in the keys that are checked apart: the
    reference itself, unless it differs in one of them, or a plainer point has been appended since.
    """
    peers: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        if point.reference and not point.lossy:
            apart = [setting(point.config, name) for name, k in point.traits.keys.items() if k.checked_apart]
            peers[repr([point.reference, apart])].append(point)

    def preference(point: Point) -> tuple[int, bool]:
        return plainness(flatten(point.config), point.traits.keys), point.reference != point.id

    found: dict[str, str] = {}
    for group in peers.values():
        if alone := [point for point in group if point.baseline == point.id]:
            control = min(alone, key=preference) if len(alone) > 1 else alone[0]
            found |= {point.id: control.id for point in group if point.baseline != control.id}
    return found


def setting(config: Mapping[str, Any], key: str) -> Any:
    """None if its workload or its model lacks the key."""
    with suppress(KeyError, TypeError):
        return value_at(config, key)
