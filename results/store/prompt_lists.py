"""A plan stores each list of prompts once, however many points share it. Every rank reads the whole plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from results.store.records import Point
from results.store.references import setting


class PromptList(msgspec.Struct):
    points: list[str]
    prompts: list[str]


def take_out(points: Sequence[Point]) -> tuple[list[Point], Any]:
    """The points without their lists, and those lists as JSON holds them."""
    lists: dict[tuple[str, ...], PromptList] = {}
    bare = []
    for point in points:
        prompts = setting(point.config, "workload.prompt_list")
        if point.labels.get("workload") == "diffusion" and prompts:
            lists.setdefault(tuple(prompts), PromptList([], prompts)).points.append(point.id)
            point = _with(point, None)
        bare.append(point)
    return bare, msgspec.to_builtins(list(lists.values()))


def put_back(points: Sequence[Point], stored: Any) -> Iterator[Point]:
    lists = {point: one.prompts for one in msgspec.convert(stored, list[PromptList]) for point in one.points}
    return (_with(point, lists[point.id]) if point.id in lists else point for point in points)


def _with(point: Point, prompts: list[str] | None) -> Point:
    workload = msgspec.convert(point.config.get("workload"), dict[str, Any]) | {"prompt_list": prompts}
    return replace(point, config=point.config | {"workload": workload})
