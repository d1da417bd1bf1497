"""Pareto fronts."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def front(things: Iterable[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """Those that no other beats in both costs, in order of the first. Of equals, the earliest stays."""
    kept: list[T] = []
    for thing in sorted((one for one in things if not any(map(math.isnan, costs(one)))), key=costs):
        if not kept or costs(thing)[1] < costs(kept[-1])[1]:
            kept.append(thing)
    return kept
