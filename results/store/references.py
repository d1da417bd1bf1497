"""Which points are one work, and which of them is plain enough to be its reference."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from results.keys import flatten, value_at
from results.store.records import Point
from results.store.traits import Key, declared


def work_and_plainness(config: Mapping[str, Any], keys: Mapping[str, Key]) -> tuple[str, int]:
    """A key that is equal for the configs of one work, and how far this one's methods are from plain."""
    work, distance = [], 0
    for name, value in flatten(config).items():
        if not (key := declared(keys, name)).competes:
            work.append((name, value))
        elif key.plain:
            distance += key.plain.index(value) if value in key.plain else len(key.plain)
    return hashlib.sha256(ascii(sorted(work)).encode()).hexdigest(), distance


def with_references(points: Sequence[Point]) -> list[Point]:
    """The points of a plan that names no references, each with the plainest baseline of its work."""
    found = {p.id: work_and_plainness(p.config, p.traits.keys) for p in points if p.baseline == p.id}
    plainest: dict[str, str] = {}
    for baseline, (work, _) in sorted(found.items(), key=lambda item: item[1][1]):
        plainest.setdefault(work, baseline)
    return [replace(p, reference=plainest[found[p.baseline][0]]) if p.baseline else p for p in points]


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

    def plainness(point: Point) -> tuple[int, bool]:
        return work_and_plainness(point.config, point.traits.keys)[1], point.reference != point.id

    found: dict[str, str] = {}
    for group in peers.values():
        if alone := [point for point in group if point.baseline == point.id]:
            control = min(alone, key=plainness) if len(alone) > 1 else alone[0]
            found |= {point.id: control.id for point in group if point.baseline != control.id}
    return found


def setting(config: Mapping[str, Any], key: str) -> Any:
    """None if its workload or its model lacks the key."""
    with suppress(KeyError, TypeError):
        return value_at(config, key)
