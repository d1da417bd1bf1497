"""This module gives points that were planned by different releases the same config keys.

A plan stores the declared default of every key. When an older plan is compared or joined with a newer one,
it takes the defaults of the keys that it lacks. So a new key whose default changes nothing needs no
migration. A plan that is used alone needs nothing, because a `Section` reads a missing key as its default.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from results.store.folder import SweepFolder
from results.store.records import Point
from results.store.traits import Traits


def aligned(*plans: Iterable[Point]) -> list[list[Point]]:
    """Return the points of each plan, with the keys and the kinds that only the other plans declare."""
    sides = [list(points) for points in plans]
    declarations: dict[str, list[Traits]] = {}
    for points in sides:
        for workload, traits in {_workload(point): point.traits for point in points}.items():
            known = declarations.setdefault(workload, [])
            if all(traits.defaults != other.defaults for other in known):
                known.append(traits)
    return [_completed(points, declarations) for points in sides]


def align_folders(folders: Sequence[SweepFolder]) -> None:
    """Align the plans of these folders in memory. Call this before reading their rows."""
    sides = aligned(*(folder.plan.points for folder in folders))
    for folder, points in zip(folders, sides, strict=True):
        folder.plan = replace(folder.plan, points=points)


def _workload(point: Point) -> str:
    return str(point.labels.get("workload"))


def _completed(points: list[Point], declarations: Mapping[str, list[Traits]]) -> list[Point]:
    completed = []
    traits: dict[int, Traits] = {}  # by identity, as many points share one object
    for point in points:
        declared = declarations[_workload(point)]
        if len(declared) > 1:
            if id(point.traits) not in traits:
                traits[id(point.traits)] = _combined(point.traits, declared)
            config = point.config
            for other in declared:
                config = _with_defaults(config, other.defaults)
            point = replace(point, config=config, traits=traits[id(point.traits)])
        completed.append(point)
    return completed


def _combined(traits: Traits, others: Iterable[Traits]) -> Traits:
    keys, defaults = traits.keys, traits.defaults
    for other in others:
        keys = other.keys | keys
        defaults = _with_defaults(defaults, other.defaults) if defaults else other.defaults
    return replace(traits, keys=keys, defaults=defaults)


def _with_defaults(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config in which missing keys, at the top or in a section, have their defaults."""
    filled = dict(config)
    for name, default in defaults.items():
        if name not in config:
            filled[name] = default
        elif isinstance(default, dict) and _declares(name, default, config[name]):
            missing = {key: value for key, value in default.items() if key not in config[name]}
            filled[name] = {**config[name], **missing}
    return filled


def _declares(name: str, defaults: Mapping[str, Any], section: Any) -> bool:
    """Return whether the defaults belong to this section. Each launcher has different keys."""
    return isinstance(section, dict) and (name != "launcher" or section.get("name") == defaults.get("name"))
