"""This module enforces the limits that catch a typing slip or a runaway file. Each is a config key."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import Any

from workloads.config import PointConfig, Section
from workloads.registry import SPECS
from workloads.spec import BadInput, WorkloadSpec

DEEPEST = 64  # OmegaConf recurses several calls a level, so Python's stack ends not far past this

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_LIMIT_OF_RUNS = dict.fromkeys(("repeats", "warmup_runs"), "max_repeats")
_LIMIT_OF_KEY = dict(_LIMIT_OF_RUNS)
for _spec in SPECS.values():
    _LIMIT_OF_KEY |= {f"workload.{key}": limit for key, limit in _spec.SIZES.items()}


class FileLimits(Section):
    """FileLimits bound each YAML file. Only the command line is read early enough to set them."""

    max_file_bytes: int = 1_000_000
    """The most bytes in a YAML file. Set it on the command line."""
    max_file_values: int = 100_000
    """The most keys and values in a YAML file or behind one `${...}`, with every alias written out.
    Each 100 characters of text count as one more. Set it on the command line."""
    max_nesting: int = 20
    """The most levels of lists and mappings in a YAML file, up to 64. Set it on the command line."""


class SizeLimits(Section):
    """SizeLimits bound the sizes of each point. A workload's `SIZES` says which limit bounds which key."""

    max_side: int = 65_536
    """The largest height or width. It also bounds `x_res`, `y_res` and the probe's `matmul_size`."""
    max_frames: int = 10_000
    """The largest `workload.frames`."""
    max_sequence: int = 100_000_000
    """The largest `workload.seq_len` or `workload.text_tokens`."""
    max_steps: int = 10_000
    """The largest `workload.steps`."""
    max_batch: int = 1_000_000
    """The largest `workload.batch_size`."""
    max_prompts: int = 10_000
    """The most prompts in `workload.prompts`."""
    max_repeats: int = 1_000_000
    """The largest `repeats`, `warmup_runs`, `workload.calls` or `workload.iterations`."""


def require_within(limits: SizeLimits, config: PointConfig[Any], spec: type[WorkloadSpec]) -> None:
    """Raise `BadInput` if one of a point's sizes is over its limit."""
    for key, limit in _LIMIT_OF_RUNS.items():
        _require_size_within(limits, limit, key, config[key])
    for key, limit in spec.SIZES.items():
        value: Any = config["workload"]
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            _require_size_within(limits, limit, f"workload.{key}", value)


def _require_size_within(limits: SizeLimits, limit: str, key: str, value: Any) -> None:
    size = len(value) if isinstance(value, list) else value
    if isinstance(size, int) and size > limits[limit]:
        culprit = f"the length of {key}, {size}," if isinstance(value, list) else f"{key}={value}"
        raise BadInput(f"{culprit} is over the limit of {limits[limit]:,}; raise it with {limit}={size}")


def looks_oversized(limits: SizeLimits, line: str) -> bool:
    """Return whether an override's value seems to be over its limit, without composing a config."""
    key, _, value = line.lstrip("+").partition("=")
    digits = re.fullmatch(r"[0-9]{1,100}", value.replace("_", ""))
    return key in _LIMIT_OF_KEY and digits is not None and int(digits[0]) > limits[_LIMIT_OF_KEY[key]]


def require_bounded_expansion(limits: FileLimits, values: dict[str, Any]) -> None:
    """Raise `BadInput` if an interpolation would expand to too many values. Nothing is resolved to tell."""
    parts: dict[str, list[str]] = defaultdict(list)  # what each section holds, and each value refers to
    for key, value in values.items():
        path = key.split(".")
        for depth in range(1, len(path)):
            parts[".".join(path[:depth])].append(key)
        references = _REFERENCE.findall(value) if isinstance(value, str) else []
        for dots, name in references:
            start = path[: -len(dots)] if dots else []
            parts[key].append(".".join([*start, *re.findall(r"[\w-]+", name)]))
    try:
        order = list(TopologicalSorter(parts).static_order())
    except CycleError:
        return  # OmegaConf reports the cycle later, and names its key
    sizes: dict[str, int] = {}
    most = limits.max_file_values
    for key in order:
        text_size = 1 + len(str(values.get(key))) // 100
        sizes[key] = text_size + sum(sizes[part] for part in parts.get(key, ()))
        if key in values and sizes[key] > most:
            raise BadInput(
                f"{key}, with each ${{...}} written out, is over the limit of {most:,} values; "
                f"raise it with max_file_values={10 * most}"
            )
