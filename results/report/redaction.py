"""This module hides the parts of a sweep's config that its report must not show.

People pass reports on, and no rule can find every secret. So a report shows a text value of the config only
if its key is known to be harmless, or if the value tells rows apart.
"""

import json
import re
from copy import copy
from dataclasses import replace
from typing import Any

from results.keys import flatten
from results.store.folder import SweepFolder
from results.store.records import Plan, Point, one_line
from results.store.references import setting
from results.store.secrets import PLACEHOLDER, is_distinctive
from results.tables.merge import Merge

HIDDEN = "(hidden)"

_SETUP = "launcher.setup"
_OPTION = re.compile(r"--[a-z][a-z_-]*|-\w")
_HARMLESS = re.compile(
    r"(model|parallel|cache|sparsity|reference)(\..+)?"
    r"|launcher(\.(name|partition|gpu_type|gpu_request|link|network|gpus_per_node))?"
    r"|workload(\.(name|target|path|module|objective|reduce))?"
    r"|degree|n_gpus|seed|dtype|device|quantize|threads|compile|cuda_graph|repeats|warmup_runs|timeout"
    r"|profile|experiment|site|out|forecast|best|append|detach|dry_run|isolate"
)
# These workloads hand their keys to no other program.
_OUR_WORKLOADS = ("diffusion", "attention", "audio_train", "generate", "probe")


def redacted(merge: Merge) -> Merge:
    """Return a copy of the sweep whose labels, commands, reasons and logs are safe to show in a report."""
    plan = merge.folder.plan
    folder = SweepFolder(merge.folder.path)
    points = shown_points(plan)
    command, *later = (_shown_command(plan, words) for words in plan.commands)
    folder.plan = replace(plan, points=points, command=command, later_commands=later)
    folder.secrets = merge.folder.secrets
    shown = copy(merge) if points == plan.points else Merge(folder)  # merging a large sweep takes long
    shown.folder = folder
    folder.secrets.withheld = dict.fromkeys(_private_texts(plan), HIDDEN)  # for the logs too
    shown.rows = {
        name: row | {"reason": folder.secrets.mask(row["reason"])} for name, row in shown.rows.items()
    }
    return shown


def shown_points(plan: Plan) -> list[Point]:
    """Return the plan's points, with labels that are safe to show."""
    points = plan.points
    for key in plan.swept:
        if key == _SETUP or not _is_harmless(plan, key):
            points = _relabelled(points, key)
    return points


def shown_config(plan: Plan, point: Point) -> dict[str, Any]:
    """Return a point's config by dotted keys, with the values that may not be shown replaced."""
    config = flatten(point.config)
    for key, value in config.items():
        if value and not (isinstance(value, int | float) or _is_harmless(plan, key)):
            config[key] = point.labels.get(key, HIDDEN)
    return config


def may_show(plan: Plan, key: str) -> bool:
    """Return whether a config key is harmless, or holds nothing but numbers in this plan."""
    values = (setting(point.config, key) for point in plan.points)
    return _is_harmless(plan, key) or all(not value or isinstance(value, int | float) for value in values)


def _relabelled(points: list[Point], key: str) -> list[Point]:
    """Relabel a swept list. Set-ups get numbers, and other lists keep only options and varying words."""
    lists: dict[str, tuple[str, ...]] = {}
    for point in points:
        value = setting(point.config, key)
        if isinstance(value, list):
            lists[point.id] = tuple(map(str, value))
    distinct = list(dict.fromkeys(lists.values()))
    constant = set.intersection(*map(set, distinct)) if distinct else set()

    def label(words: tuple[str, ...]) -> str:
        if key == _SETUP:
            return f"set-up {distinct.index(words) + 1}"
        return json.dumps(
            [HIDDEN if word in constant and not _OPTION.fullmatch(word) else word for word in words]
        )

    labels = {point: {key: label(words)} for point, words in lists.items()}
    return [replace(point, labels=point.labels | labels.get(point.id, {})) for point in points]


def _is_harmless(plan: Plan, key: str) -> bool:
    if _HARMLESS.fullmatch(key):
        return True
    return key.startswith("workload.") and all(
        p.labels.get("workload") in _OUR_WORKLOADS for p in plan.points
    )


def _shown_command(plan: Plan, words: list[str]) -> list[str]:
    return [_shown_word(plan, word) for word in words]


def _shown_word(plan: Plan, word: str) -> str:
    key, assigns, value = word.partition("=")
    name = key.lstrip("+~").removeprefix("reference.")
    is_label = name in plan.swept and name != _SETUP and "[" not in value
    is_shown = key.startswith("-") or ((is_label or _is_harmless(plan, name)) and not value.startswith("{"))
    return word if is_shown or not assigns else f"{key}={HIDDEN}"


def _private_texts(plan: Plan) -> set[str]:
    """Return the set-up lines and the values of unswept variables, which a reason or a log may quote."""
    texts: set[str] = set()
    for point in plan.points:
        for line in point.config.get("launcher", {}).get("setup") or []:
            texts |= {line, one_line(line, 120)}  # a batch script quotes a failed line so
        variables = point.config.get("env", {}).items()
        texts |= {str(value) for name, value in variables if f"env.{name}" not in plan.swept}
    # A placeholder says which secret was replaced, and gives nothing away.
    return {text for text in texts if is_distinctive(text) and not PLACEHOLDER.fullmatch(text)}
