"""This module checks a stored plan before the launcher acts on it."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from launcher.config.schema import LAUNCHERS
from results.keys import flatten
from results.store.files import reading
from results.store.folder import SweepFolder
from results.store.records import Plan, Point
from workloads.config import PointConfig, Section
from workloads.registry import config_of, spec_for, spec_of
from workloads.spec import BadInput, YamlSpec

_ALWAYS_SET = ("device", "threads", "env", "timeout")


def checked_plan(folder: SweepFolder) -> Plan:
    """Return the folder's plan. Raise `FolderError` for a config that no planner could have written."""
    for point in folder.plan.points:
        with reading(folder.plan_file, f"point {point.id}: "):
            _check(point)
    return folder.plan


def named_point(plan: Plan, name: str, option: str = "") -> Point:
    """Return the point with this id, or raise `BadInput`. `option` is the option that named it, if any."""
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
    launcher = str(config["launcher"].get("name"))
    if launcher not in LAUNCHERS:
        raise ValueError(f"launcher.name={launcher} is not one of: {', '.join(LAUNCHERS)}")
    # A user's spec may not be importable here, so its keys are not checked.
    spec = YamlSpec if "_spec_" in config["workload"] else spec_for(str(config["workload"].get("name")))
    msgspec.convert(config, _config_type(spec, LAUNCHERS[launcher]))
    missing = [name for name in _ALWAYS_SET if config.get(name) is None]
    if missing:
        raise ValueError(f"its config has no {missing[0]}")
    if "target" not in config["workload"]:
        raise ValueError("its config has no workload.target")
    if spec.TRACEABLE and not config.get("model"):
        raise ValueError("it has no model")


@cache
def _config_type(workload: type[Section], launcher: type[Section]) -> Any:
    return _struct(PointConfig, workload=_struct(workload), launcher=_struct(launcher))


def _struct(section: type[Section], **inner: Any) -> Any:
    """Return a msgspec type with a section's keys, any of which may be absent or null."""
    fields = []
    for name, field in section.FIELDS.items():
        kind = inner.get(name) or (_struct(field.section) if field.section else field.type)
        fields.append((name, kind if kind is Any else kind | None, None))
    return msgspec.defstruct(section.__name__, fields)


def require_same_project(folder: SweepFolder, points: Iterable[Point]) -> None:
    """Raise `BadInput` if the user seems to work in a copy of the project whose files the sweep would run.

    A plan names files in the directory where it was made. Running from that directory confirms them.
    """
    project, here = Path(folder.plan.directory), Path.cwd()
    if not folder.plan.directory or project.resolve() == here:
        return
    around = dict.fromkeys([*folder.path.resolve().parents, here, *here.parents])
    others = [directory for directory in around if not project.resolve().is_relative_to(directory)]
    files = dict.fromkeys(file for point in points for file in _possible_files(point, project))
    for file in files:
        if not file.is_relative_to(project):
            continue
        name = file.relative_to(project)
        for other in others:
            if _is_another_file(other / name, file):
                raise BadInput(
                    f"the sweep uses {name} in {project}, and {other} has a {name} of its own; start a new "
                    f"sweep to use that one, or run this command from {project} to go on with the first"
                )


def _possible_files(point: Point, project: Path) -> Iterator[Path]:
    """Yield every word of a point's config as a path, and the files in which its modules could be."""
    config = config_of(point)
    directory = project / str(config.workload.get("directory") or ".")
    for value in flatten(point.config).values():
        for text in value if isinstance(value, list) else [value]:
            words = [text, *re.split(r"[\s=]+", text)] if isinstance(text, str) else []
            yield from (directory / word for word in words)
    modules = [(project, code.path.rpartition(".")[0]) for code in spec_of(config).user_code(config)]
    for root, module in [*modules, (directory, str(config.workload.get("module") or ""))]:
        path = module.replace(".", "/")
        if path:
            yield from (root / name for name in (f"{path}.py", f"{path}/__init__.py", f"{path}/__main__.py"))


def _is_another_file(theirs: Path, ours: Path) -> bool:
    try:
        return theirs.is_file() and ours.is_file() and not theirs.samefile(ours)
    except OSError:  # a prompt may be too long for a file's name
        return False
