"""This module finds the point of a task that uses the plainest methods, against which others are checked."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from results.keys import flatten, value_at
from results.store.records import Point
from results.store.traits import Key, declared


def plainness(config: Mapping[str, Any], keys: Mapping[str, Key]) -> int:
    """Return how far the methods of a flat config are from the plain ones.

    A reference has the lowest score.
    """
    distance = 0
    for name, value in config.items():
        key = declared(keys, name)
        if key.plain and key.competes:
            distance += key.plain.index(value) if value in key.plain else len(key.plain)
    return distance


def controls(points: Sequence[Point]) -> dict[str, str]:
    """Map each point without a lossy method to the one-rank point whose output it must match.

    That control is the plainest point that has the same reference and the same values of the `checked_apart`
    keys. It is usually the reference itself. A point whose control is its baseline is left out.
    """
    peers: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        if point.reference and not point.lossy:
            names = [name for name, key in point.traits.keys.items() if key.checked_apart]
            apart = [setting(point.config, name) for name in names]
            peers[repr([point.reference, apart])].append(point)

    def preference(point: Point) -> tuple[int, bool]:
        return plainness(flatten(point.config), point.traits.keys), point.reference != point.id

    found: dict[str, str] = {}
    for group in peers.values():
        baselines = [point for point in group if point.baseline == point.id]
        if baselines:
            control = min(baselines, key=preference) if len(baselines) > 1 else baselines[0]
            found |= {point.id: control.id for point in group if point.baseline != control.id}
    return found


def picture_sources(points: Collection[Point], reference: str) -> list[Point]:
    """Return the points that draw a reference's pictures. Each stands in if those before it did not fit."""
    layouts = [point for point in points if point.baseline == reference and point.exact]
    layouts.sort(key=lambda point: (point.id != reference, point.n_gpus))
    one_rank = [point for point in points if point.baseline == point.id != reference]
    return layouts + [point for point in one_rank if point.reference == reference and not point.lossy]


def setting(config: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in a nested config, or None if the config lacks the key."""
    with suppress(KeyError, TypeError):
        return value_at(config, key)
