"""Limits that catch a slip of the finger or a runaway file. Each is a key, so each can be raised."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import Any

from results.store.references import setting
from workloads.config import PointConfig, Section
from workloads.registry import SPECS
from workloads.spec import BadInput, WorkloadSpec

DEEPEST = 64  # OmegaConf recurses several calls a level, so Python's stack ends not far past this

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_RUNS = dict.fromkeys(("repeats", "warmup_runs"), "max_repeats")
_BOUNDED = _RUNS | {f"workload.{key}": limit for spec in SPECS.values() for key, limit in spec.SIZES.items()}


class FileLimits(Section):
    """Of each YAML file. Only the command line is read early enough to set them."""

    max_file_bytes: int = 1_000_000
    max_file_values: int = 100_000  # with each alias counted as all that it stands for
    max_nesting: int = 20


class SizeLimits(Section):
    """Of each point. A spec's `SIZES` says which of its keys each one bounds."""

    max_side: int = 65_536
    max_frames: int = 10_000
    max_sequence: int = 100_000_000
    max_steps: int = 10_000
    max_batch: int = 1_000_000
    max_prompts: int = 10_000
    max_repeats: int = 1_000_000


def require_within(limits: SizeLimits, config: PointConfig[Any], spec: type[WorkloadSpec]) -> None:
    sizes = [(key, config[key], limit) for key, limit in _RUNS.items()]
    sizes += [(f"workload.{key}", setting(config.workload, key), limit) for key, limit in spec.SIZES.items()]
    for key, value, limit in sizes:
        size, what = (
            (len(value), f"the length of {key}, {len(value)},")
            if isinstance(value, list)
            else (value, f"{key}={value}")
        )
        if isinstance(size, int) and size > limits[limit]:
            raise BadInput(f"{what} is over the limit of {limits[limit]:,}; raise it with {limit}={size}")


def looks_oversized(limits: SizeLimits, line: str) -> bool:
    """Whether an override of one value is likely to be refused, told without composing anything."""
    key, _, value = line.lstrip("+").partition("=")
    digits = re.fullmatch(r"[0-9]{1,100}", value.replace("_", ""))
    return key in _BOUNDED and digits is not None and int(digits[0]) > limits[_BOUNDED[key]]


def require_bounded_expansion(limits: FileLimits, values: dict[str, Any]) -> None:
    """Count what each `${...}` stands for, as for an alias, without resolving it. `values` are by key."""
    parts: dict[str, list[str]] = defaultdict(list)  # what each section holds, and each value refers to
    for key, value in values.items():
        path = key.split(".")
        for depth in range(1, len(path)):
            parts[".".join(path[:depth])].append(key)
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            start = path[: -len(dots)] if dots else []
            parts[key].append(".".join([*start, *re.findall(r"[\w-]+", name)]))
    try:
        order = list(TopologicalSorter(parts).static_order())
    except CycleError:
        return  # OmegaConf names the key
    sizes: dict[str, int] = {}
    for key in order:
        sizes[key] = 1 + len(str(values.get(key))) // 100 + sum(sizes[part] for part in parts.get(key, ()))
        if key in values and sizes[key] > (most := limits.max_file_values):
            raise BadInput(
                f"{key}, with each ${{...}} written out, is over the limit of {most:,} values; "
                f"raise it with max_file_values={10 * most}"
            )
