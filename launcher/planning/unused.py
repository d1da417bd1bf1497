"""Names the keys that were given, and that no point of the plan uses."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from launcher.config.grids import Request
from results.keys import flatten
from results.store.records import Point
from workloads.registry import spec_of


def notes(request: Request, points: list[Point], interpolations: Iterable[str]) -> list[str]:
    """A key that an interpolation names may have its effect through that, so it is never listed."""
    named = set(re.findall(r"\w+", " ".join(re.findall(r"\$\{[^{}]*", " ".join(interpolations)))))
    unused = [
        key
        for key, turned_on in dict.fromkeys(_given(request))
        if key.rpartition(".")[2] not in named and not any(_uses(point, key, turned_on) for point in points)
    ]
    workloads = " or ".join(dict.fromkeys(str(point.labels["workload"]) for point in points))
    return [f"{key} has no effect on any point of this {workloads} sweep" for key in dict.fromkeys(unused)]


def _given(request: Request) -> Iterator[tuple[str, bool]]:
    """Each key that was given a value, and whether that is `true`."""
    for grid in request.grids:
        for axis in grid.values():
            override = axis.override
            if not override.is_delete():
                for value in (
                    override.sweep_iterator() if override.is_sweep_override() else [override.value()]
                ):
                    given = flatten({axis.key: value})
                    yield from ((key, one is True) for key, one in given.items() if one is not None)


def _uses(point: Point, key: str, turned_on: bool) -> bool:
    """Planning sets a key that does not apply to null, or to false."""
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
