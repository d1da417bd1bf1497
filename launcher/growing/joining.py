"""This module joins the points of several plans: it finds equal points, and renames and labels the others."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from launcher.config.schema import LAUNCHERS
from results.keys import as_cell, flatten, is_layout
from results.store.identity import point_key
from results.store.records import Plan, Point
from workloads.spec import BadInput

Flat = dict[str, Any]

_FAMILY = ("workload", "model")
_DESCRIPTIVE = ("model.variants", "model.facts")  # these only set other keys, which are compared


class Configs:
    """A Configs object compares the points of several plans by the keys that matter between those plans."""

    def __init__(self, plans: Sequence[Plan], ignored: Collection[str] = ()) -> None:
        self._ignored = set(ignored)
        self.swept = list(dict.fromkeys(key for plan in plans for key in plan.swept))

    def flat(self, point: Point) -> Flat:
        """Return the flat config that identifies a point. Scheduling keys count only if they are swept."""
        launcher = LAUNCHERS[point.launcher]
        scheduling = {
            "timeout",
            "launcher.price",
            *(f"launcher.{key}" for key in (*launcher.WHOLE_SWEEP, *launcher.SCHEDULING)),
        }
        ignored = (scheduling | self._ignored) - {"launcher.name", *self.swept}
        return {
            key: value
            for key, value in flatten(point.config).items()
            if key not in ignored and value is not None and not key.startswith(_DESCRIPTIVE)
        }

    def identity(self, point: Point) -> str:
        return point_key(self.flat(point))

    def labelled(self, points: Sequence[Point], named: Collection[str] = ()) -> tuple[list[Point], list[str]]:
        """Return the points with a label for each key that tells them apart, and the list of those keys."""
        # A script's arguments may spell out the layout, so points are compared by their baselines.
        sources = {point.baseline or point.id for point in points if not point.skipped}
        flats = [self.flat(point) | _family(point) for point in points if point.id in sources]
        families = [key for key in _FAMILY if key not in self.swept and _varies(flats, key, ())]
        swept = [*families, *self.swept]
        keys = dict.fromkeys(key for flat in flats for key in flat if not is_layout(key))
        for key in sorted(keys, key=lambda key: key not in named):
            # A key that the user did not name gets a label only if the labels so far do not explain it.
            given = _FAMILY if key in named else (*_FAMILY, *swept)
            if key not in swept and _varies(flats, key, given):
                swept.append(key)
        options = dict.fromkeys(
            key for point in points for key in point.labels if key.startswith("parallel.")
        )
        return [_with_labels(point, [*options, *swept]) for point in points], swept


def require_same_reading(points: Iterable[Point], where: Callable[[Point], str]) -> None:
    """Raise `BadInput` if two workloads share a name but not their traits, which a plan stores by name."""
    first: dict[str, Point] = {}
    for point in points:
        other = first.setdefault(str(point.labels["workload"]), point)
        for name, value in vars(point.traits).items():
            if name not in ("keys", "defaults") and value != getattr(other.traits, name):
                raise BadInput(
                    f"workload {point.labels['workload']} has {name}={getattr(other.traits, name)} in "
                    f"{where(other)}, but {value} in {where(point)}; they cannot share a folder"
                )


def renamed(points: Sequence[Point], after: Sequence[Point]) -> dict[str, str]:
    """Map each point's id to a new one, whose number follows the numbers of the points in `after`."""
    prefixes = [point.id.partition("-")[0] for point in after]
    numbers = [prefix for prefix in prefixes if prefix.isdecimal()]
    free = count(max(map(int, numbers), default=-1) + 1)
    width = max(map(len, numbers), default=2)
    return {point.id: f"{next(free):0{width}}-{point.id.partition('-')[2]}" for point in points}


def _family(point: Point) -> Flat:
    return {key: point.labels.get(key) for key in _FAMILY}


def _varies(flats: Sequence[Flat], key: str, given: Sequence[str]) -> bool:
    """Return whether configs that agree in the `given` keys differ in `key`."""
    values = defaultdict(set)
    for flat in flats:
        values[repr([flat.get(name) for name in given])].add(repr(flat.get(key)))
    return any(len(found) > 1 for found in values.values())


def _with_labels(point: Point, keys: Sequence[str]) -> Point:
    flat = flatten(point.config)
    more = {key: as_cell(flat.get(key)) for key in keys if key not in point.labels}
    return replace(point, labels=point.labels | more)
