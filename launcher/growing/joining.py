"""What it takes to put the points of several plans into one: which are equal, their names and labels."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from launcher.config.schema import LAUNCHERS
from results.keys import as_cell, flatten, is_layout
from results.store.records import Plan, Point
from workloads.config import PointConfig, Section
from workloads.registry import spec_for
from workloads.spec import BadInput, YamlSpec

Flat = dict[str, Any]

_FAMILY = ("workload", "model")


def launcher_of(point: Point) -> str:
    return str(point.config["launcher"]["name"])


class Configs:
    """Makes the configs of several plans comparable, whichever release wrote them."""

    def __init__(self, plans: Sequence[Plan], ignored: Collection[str] = ()) -> None:
        self._ignored = {"model.variants", *ignored}  # what the variants decide is in `workload`
        self.swept = list(dict.fromkeys(key for plan in plans for key in plan.swept))
        self._newer: set[tuple[type[Section], str]] = set()  # the declared keys that some plan lacks
        for point in (point for plan in plans for point in plan.points):
            for section, values in _sections(point, point.config):
                self._newer |= {(section, name) for name in section.FIELDS.keys() - values.keys()}

    def common(self, point: Point) -> dict[str, Any]:
        """Its config as the oldest plan would have it: without the newer keys that it leaves unset."""
        config = {name: dict(v) if isinstance(v, dict) else v for name, v in point.config.items()}
        for section, values in _sections(point, config):
            for name in [name for name in values if (section, name) in self._newer]:
                if values[name] in (None, getattr(section(), name)):
                    del values[name]
        return config

    def flat(self, point: Point) -> Flat:
        """The keys that make it the point that it is. Those of scheduling count only if they are swept."""
        launcher = LAUNCHERS[launcher_of(point)]
        scheduling = {
            "timeout",
            *(f"launcher.{key}" for key in (*launcher.WHOLE_SWEEP, *launcher.SCHEDULING)),
        }
        ignored = (scheduling | self._ignored) - {"launcher.name", *self.swept}
        return {
            key: value
            for key, value in flatten(self.common(point)).items()
            if key not in ignored and value is not None
        }

    def identity(self, point: Point) -> str:
        return json.dumps(self.flat(point), sort_keys=True)

    def labelled(self, points: Sequence[Point], named: Collection[str] = ()) -> tuple[list[Point], list[str]]:
        """The points with a label for each key that now tells them apart, and those keys."""
        by_id = {point.id: point for point in points}
        # A script's arguments may spell out the layout, so a baseline speaks for its points.
        sources = {point.baseline or point.id for point in points if not point.skipped}
        flats = [self.flat(by_id[one]) | _family(by_id[one]) for one in by_id if one in sources]
        swept = list(self.swept)
        swept[:0] = [key for key in _FAMILY if key not in swept and _varies(flats, key, ())]
        keys = dict.fromkeys(key for flat in flats for key in flat if not is_layout(key))
        for key in sorted(keys, key=lambda key: key not in named):
            if key not in swept and _varies(flats, key, _FAMILY if key in named else (*_FAMILY, *swept)):
                swept.append(key)
        options = dict.fromkeys(
            key for point in points for key in point.labels if key.startswith("parallel.")
        )
        return [_with_labels(point, [*options, *swept]) for point in points], swept


def require_same_reading(points: Iterable[Point], where: Callable[[Point], str]) -> None:
    """Refuse points whose workloads share a name but are read differently: a plan stores that once."""
    first: dict[str, Point] = {}
    for point in points:
        other = first.setdefault(str(point.labels["workload"]), point)
        for name, value in vars(point.traits).items():
            if name != "keys" and value != getattr(other.traits, name):
                raise BadInput(
                    f"workload {point.labels['workload']} has {name}={getattr(other.traits, name)} in "
                    f"{where(other)}, but {value} in {where(point)}; they cannot share a folder"
                )


def renamed(points: Sequence[Point], after: Sequence[Point]) -> dict[str, str]:
    """Ids for these points, by their own, whose numbers go on from those of `after`."""
    numbers = [digits for point in after if (digits := point.id.partition("-")[0]).isdecimal()]
    free, width = count(max(map(int, numbers), default=-1) + 1), max(map(len, numbers), default=2)
    return {point.id: f"{next(free):0{width}}-{point.id.partition('-')[2]}" for point in points}


def _sections(point: Point, config: dict[str, Any]) -> Iterator[tuple[type[Section], dict[str, Any]]]:
    """The config and its sections, each with the class that declares its keys."""
    workload = config["workload"]  # a user's spec may not be importable here
    own = {
        "workload": YamlSpec if "_spec_" in workload else spec_for(workload.get("name")),
        "launcher": LAUNCHERS[launcher_of(point)],
    }
    yield PointConfig, config
    for name, field in PointConfig.FIELDS.items():
        if (section := own.get(name, field.section)) and config.get(name):
            yield section, config[name]


def _family(point: Point) -> Flat:
    return {key: point.labels.get(key) for key in _FAMILY}


def _varies(flats: Sequence[Flat], key: str, given: Sequence[str]) -> bool:
    """Whether configs that agree in the `given` keys differ in this one."""
    values = defaultdict(set)
    for flat in flats:
        values[repr([flat.get(one) for one in given])].add(repr(flat.get(key)))
    return any(len(found) > 1 for found in values.values())


def _with_labels(point: Point, keys: Sequence[str]) -> Point:
    flat = flatten(point.config)
    more = {key: as_cell(flat.get(key)) for key in keys if key not in point.labels}
    return replace(point, labels=point.labels | more)
