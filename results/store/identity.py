"""What makes two points the same. There are three keys, from the strictest to the loosest.

The point: equal configs. Planning, `append` and `merge` give equal points one row.
The task: what a point computes. Its rows share a reference, and compete in a verdict and in `pick`.
The match: a task under one layout, as `compare` and a forecast look for it in another sweep.

Configs are flat here, as `results.keys.flatten` gives them, and `keys` are their declarations.
"""

import hashlib
import json
from collections.abc import Collection, Container, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from results.keys import flatten
from results.store.records import Point
from results.store.traits import Key, Kind, Match, declared

Flat = Mapping[str, Any]
Keys = Mapping[str, Key]

_WITHOUT_COLUMN = ("model.cfg", "model.packing")  # unlike a model's defaults, they change a run
_METADATA = "*._*"  # such as the version that diffusers writes into a config


def point_key(config: Mapping[str, Any]) -> str:
    """Return a key that is equal for equal configs. It is a digest, as one may hold thousands of prompts."""
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()


def task_values(config: Flat, keys: Keys, swept: Container[str]) -> dict[str, Any]:
    """Return the values that say what a point computes.

    A model's defaults and where files lie count only if the user `swept` them, so that two folders or
    machines agree on a task.
    """
    values = {}
    for name, value in config.items():
        key = declared(keys, name)
        if key.kind == Kind.WORK and value not in (None, ""):
            if name in swept or _always_defines_task(name, key):
                values[name] = value
            elif name == "workload.path":  # its name tells one script from another
                values[name] = PurePath(str(value)).name
    return values


def _always_defines_task(name: str, key: Key) -> bool:
    return key.match == Match.ALWAYS or (key.column and key.match != Match.NEVER) or name in _WITHOUT_COLUMN


def task_key(config: Flat, keys: Keys, swept: Container[str] | None = None) -> str:
    """Return a key that is equal for one task on the same resources.

    `swept` is as for `task_values`. Without it every key counts, as it must for points to share a reference.
    """
    if swept is None:
        return point_key({name: value for name, value in config.items() if not declared(keys, name).competes})
    place = {name: value for name, value in config.items() if declared(keys, name).kind == Kind.PLACE}
    return point_key(task_values(config, keys, swept) | place)


def task_of(point: Point, points: Mapping[str, Point], swept: Container[str] | None = None) -> str:
    """Return the `task_key` of a planned point. `points` is the whole plan, by id."""
    source = source_of(point, points)
    # Appended points may have been scheduled otherwise, so the launcher's keys count only if they are swept.
    config = flatten({**source.config, "launcher": {}})
    config |= {name: value for name, value in source.labels.items() if name.startswith("launcher.")}
    return task_key(config, source.traits.keys, swept)


def source_of(point: Point, points: Mapping[str, Point]) -> Point:
    """Return the point whose config gives this one's task. Its own may be lossy, or spell out its layout."""
    return points.get(point.reference or point.baseline or "", point)


def match_key(config: Flat, names: Iterable[str]) -> tuple[Any, ...]:
    """Return a key that is equal for points that match. `names` are the keys for which `must_match` holds."""
    return tuple(map(config.get, names))


def must_match(name: str, keys: Keys, ignored: Collection[str]) -> bool:
    """Whether the points of two sweeps must agree in this key, even if neither sweep varies it."""
    return declared(keys, name).match == Match.ALWAYS and not may_differ(name, keys, ignored)


def may_differ(name: str, keys: Keys, ignored: Collection[str]) -> bool:
    """Whether points match whatever this key's values. The keys under an `ignored` one are ignored too."""
    patterns = (_METADATA, *ignored, *(f"{key}.*" for key in ignored))
    return declared(keys, name).match == Match.NEVER or any(fnmatchcase(name, glob) for glob in patterns)
