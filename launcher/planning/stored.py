"""Checks the configs of a stored plan against the schema, before the launcher acts on them."""

from difflib import get_close_matches
from functools import cache
from typing import Any

import msgspec

from launcher.config.schema import LAUNCHERS
from results.store.folder import SweepFolder, reading
from results.store.records import Plan, Point
from workloads.config import PointConfig, Section
from workloads.registry import spec_for
from workloads.spec import BadInput, YamlSpec

_ALWAYS_SET = ("device", "threads", "env", "timeout")


def checked_plan(folder: SweepFolder) -> Plan:
    """The folder's plan. Raises `FolderError` for a config that no planner could have written."""
    for point in folder.plan.points:
        with reading(folder.plan_file, f"point {point.id}: "):
            _check(point)
    return folder.plan


def named_point(plan: Plan, name: str, option: str = "") -> Point:
    """The point that a user named, on the command line after `option` if there is one."""
    points = {point.id: point for point in plan.points}
    if name not in points:
        close = [point for point in points if name in point] or get_close_matches(name, points, 1)
        hint = f"did you mean {close[0]}?" if close else "the column `point` has their names"
        raise BadInput(f"{option} {name}: the sweep has no such point; {hint}".lstrip())
    return points[name]


def _check(point: Point) -> None:
    config = point.config
    for section in ("launcher", "workload"):  # a plan that a program built may lack them
        if not isinstance(config.get(section), dict):
            raise ValueError(f"its config has no {section}")
    if (launcher := str(config["launcher"].get("name"))) not in LAUNCHERS:
        raise ValueError(f"launcher.name={launcher} is not one of: {', '.join(LAUNCHERS)}")
    # A user's spec may not be importable here, and checks its own keys.
    spec = YamlSpec if "_spec_" in config["workload"] else spec_for(str(config["workload"].get("name")))
    msgspec.convert(config, _config_type(spec, LAUNCHERS[launcher]))
    if missing := [name for name in _ALWAYS_SET if config.get(name) is None]:
        raise ValueError(f"its config has no {missing[0]}")
    if "target" not in config["workload"]:
        raise ValueError("its config has no workload.target")
    if spec.TRACEABLE and not config.get("model"):
        raise ValueError("it has no model")


@cache
def _config_type(workload: type[Section], launcher: type[Section]) -> Any:
    return _struct(PointConfig, workload=_struct(workload), launcher=_struct(launcher))


def _struct(section: type[Section], **inner: Any) -> Any:
    """A section's keys as a type for msgspec. Any may be absent or null."""
    fields = []
    for name, field in section.FIELDS.items():
        kind = inner.get(name) or (_struct(field.section) if field.section else field.type)
        fields.append((name, kind if kind is Any else kind | None, None))
    return msgspec.defstruct(section.__name__, fields)
