"""This module decides when two points are the same. It has three keys, from the strictest to the loosest.

The point key is equal for equal configs. Planning, `append` and `merge` give equal points one row.

The task key is equal for points that compute the same thing. Their rows share a reference, and compete in a
verdict and in `pick`.

The match key is equal for the same task under the same layout. `compare` and forecasts use it to find a point
in another sweep.

Configs are flat here, as `results.keys.flatten` returns them, and `keys` holds the declarations of their
keys.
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
    """Return a key that is equal for equal configs.

    It is a digest, because a config may hold thousands of prompts.
    """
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
    """Return the `task_key` of a planned point. `points` maps the ids of the whole plan to its points."""
    source = source_of(point, points)
    # Appended points may have been scheduled otherwise, so the launcher's keys count only if they are swept.
    config = flatten({**source.config, "launcher": {}})
    config |= {name: value for name, value in source.labels.items() if name.startswith("launcher.")}
    return task_key(config, source.traits.keys, swept)


def source_of(point: Point, points: Mapping[str, Point]) -> Point:
    """Return the point whose config defines this point's task: its reference, or else its baseline.

    The point's config cannot serve, because it may be lossy or spell out the layout in a program's arguments.
    """
    return points.get(point.reference or point.baseline or "", point)


def match_key(config: Flat, names: Iterable[str]) -> tuple[Any, ...]:
    """Return a key that is equal for points that match. `names` are the keys for which `must_match` holds."""
    return tuple(map(config.get, names))


def must_match(name: str, keys: Keys, ignored: Collection[str]) -> bool:
    """Return whether the points of two sweeps must agree in this key, even if neither sweep varies it."""
    return declared(keys, name).match == Match.ALWAYS and not may_differ(name, keys, ignored)


def may_differ(name: str, keys: Keys, ignored: Collection[str]) -> bool:
    """Return whether points match whatever this key's values. Keys under an `ignored` key are ignored too."""
    patterns = (_METADATA, *ignored, *(f"{key}.*" for key in ignored))
    return declared(keys, name).match == Match.NEVER or any(fnmatchcase(name, glob) for glob in patterns)
