"""This module finds the overrides that have no effect on any point of a plan."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from launcher.config.grids import Request
from results.keys import flatten
from results.store.records import Point
from workloads.registry import spec_of


def notes(request: Request, points: list[Point], interpolations: Iterable[str]) -> list[str]:
    """Return a note for each unused key. A key that an interpolation names counts as used."""
    references = re.findall(r"\$\{[^{}]*", " ".join(interpolations))
    interpolated = set(re.findall(r"\w+", " ".join(references)))
    unused = []
    for key, turned_on in dict.fromkeys(_given(request)):
        is_used = key.rpartition(".")[2] in interpolated or any(
            _uses(point, key, turned_on) for point in points
        )
        if not is_used:
            unused.append(key)
    workloads = " or ".join(dict.fromkeys(str(point.labels["workload"]) for point in points))
    return [f"{key} has no effect on any point of this {workloads} sweep" for key in dict.fromkeys(unused)]


def _given(request: Request) -> Iterator[tuple[str, bool]]:
    """Yield each key that was given a value, and whether that value is `true`."""
    for grid in request.grids:
        for axis in grid.values():
            override = axis.override
            if override.is_delete():
                continue
            values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
            for value in values:
                for key, leaf in flatten({axis.key: value}).items():
                    if leaf is not None:
                        yield key, leaf is True


def _uses(point: Point, key: str, turned_on: bool) -> bool:
    """Return whether a point uses a key. Planning sets a key that does not apply to null or false."""
    if f"{key}.".startswith(tuple(f"{name}." for name in spec_of(point.config).UNUSED)):
        return False
    if key == "parallel.fsdp" and turned_on:
        key = "parallel.shard_weights"
    value: Any = point.config
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return value is not None  # it was folded into another key, or belongs to the whole sweep
        value = value[part]
    return value is not None and not (turned_on and value is False)
