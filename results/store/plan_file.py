"""This module reads and writes plan.json.

Every rank reads the whole file, so it stores each workload's traits and each list of prompts only once.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from results.store import migrations, validation
from results.store.files import FolderError, read_json, reading, write_json
from results.store.records import Plan, Point
from results.store.references import setting
from results.store.secrets import Secrets
from results.store.traits import Traits

# Indenting needs json's slow encoder, which would take a fifth of the time to plan a large sweep.
_MOST_POINTS_INDENTED = 100


class _PromptList(msgspec.Struct, omit_defaults=True):
    points: list[str]
    prompts: list[str]
    pictures: list[dict[str, Any]] | None = None  # the paths of each prompt's input pictures


def read_plan(file: Path, secrets: Secrets) -> Plan:
    """Return the stored plan, validated and upgraded. Raise `FolderError` if it is missing or damaged."""
    data = read_json(file)
    if data is None:
        raise FolderError(f"{file.parent} is not a sweep folder: it has no plan.json")
    with reading(file):
        plan = msgspec.convert(data, Plan, strict=False)
        traits = msgspec.convert(data.get("traits", {}), dict[str, Traits])
        points = _restore_prompts(plan.points, data.get("prompt_lists", []))
        plan = replace(plan, points=migrations.with_traits(points, traits))
        validation.check_plan(plan)
        return migrations.upgraded(plan, data, secrets)


def write_plan(file: Path, plan: Plan) -> None:
    traits = {str(point.labels.get("workload")): point.traits for point in plan.points}
    points, prompt_lists = _extract_prompts(plan.points)
    data = vars(plan) | {
        "points": [_without_traits(point) for point in points],
        "traits": {workload: asdict(shared) for workload, shared in traits.items()},
        "prompt_lists": msgspec.to_builtins(prompt_lists),
    }
    write_json(file, data, indent=1 if len(points) <= _MOST_POINTS_INDENTED else None)


def _without_traits(point: Point) -> dict[str, Any]:
    return {name: value for name, value in vars(point).items() if name != "traits"}


def _extract_prompts(points: Sequence[Point]) -> tuple[list[Point], list[_PromptList]]:
    """Return the points without their lists of prompts, and each distinct list with its points."""
    lists: dict[bytes, _PromptList] = {}
    stripped = []
    for point in points:
        prompts, pictures = (setting(point.config, f"workload.{key}_list") for key in ("prompt", "picture"))
        if point.labels.get("workload") in ("diffusion", "pipeline") and prompts:
            key = msgspec.msgpack.encode([prompts, pictures])
            lists.setdefault(key, _PromptList([], prompts, pictures)).points.append(point.id)
            point = _with_prompts(point, None, None)
        stripped.append(point)
    return stripped, list(lists.values())


def _restore_prompts(points: Sequence[Point], stored: Any) -> list[Point]:
    lists: dict[str, tuple[Any, Any]] = {}
    for shared in msgspec.convert(stored, list[_PromptList]):
        lists |= dict.fromkeys(shared.points, (shared.prompts, shared.pictures))
    return [_with_prompts(point, *lists[point.id]) if point.id in lists else point for point in points]


def _with_prompts(point: Point, prompts: list[str] | None, pictures: list[dict[str, Any]] | None) -> Point:
    workload = msgspec.convert(point.config.get("workload"), dict[str, Any]) | {"prompt_list": prompts}
    if "picture_list" in workload:
        workload["picture_list"] = pictures
    return replace(point, config=point.config | {"workload": workload})
