"""Which points are one work, and which of them is plain enough to be its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from results.keys import flatten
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
    return repr(sorted(work)), distance


def with_references(points: Sequence[Point]) -> list[Point]:
    """The points of a plan that names no references, each with the plainest baseline of its work."""
    found = {p.id: work_and_plainness(p.config, p.traits.keys) for p in points if p.baseline == p.id}
    plainest: dict[str, str] = {}
    for baseline, (work, _) in sorted(found.items(), key=lambda item: item[1][1]):
        plainest.setdefault(work, baseline)
    return [replace(p, reference=plainest[found[p.baseline][0]]) if p.baseline else p for p in points]
