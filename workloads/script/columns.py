"""Keeps the names of a program's columns apart from the table's own."""

import re
from enum import StrEnum
from typing import NamedTuple

from parallel.layout import AXES
from results.columns import COLUMNS, is_reserved
from results.store.traits import Objective
from results.units import BYTES, SECONDS
from workloads.config import PointConfig

LATENCY, PEAK = "latency_s", "peak_memory_bytes"  # the table's own columns that a program may fill
WALL, SOURCE = "wall_s", "latency_source"

_TAKEN = ("degree", *AXES, *Objective.INTERVAL, WALL, SOURCE)
_AS_OURS = (LATENCY, PEAK, "samples_per_s", "tflops")  # under these names, a file's figures mean what ours do


def is_taken(column: str) -> bool:
    """Whether the table has its own use for a column of this name, so that no pattern may fill it."""
    return column in _TAKEN or (is_reserved(column) and column not in _AS_OURS)


def metric_column(key: str) -> str:
    """Name the column of a metrics file's key. A pattern may fill some of ours on purpose, but not a file."""
    section, _, rest = key.partition(".")
    is_config_key = key in PointConfig.FIELDS or (rest and section in (*PointConfig.FIELDS, "tags"))
    is_ours = key in _TAKEN or (key in COLUMNS and key not in _AS_OURS) or is_config_key
    return f"program_{key}" if is_ours else key


class Dimension(StrEnum):
    TIME = "time"
    SIZE = "size"
    RATE = "rate"


class Unit(NamedTuple):
    dimension: Dimension
    scale: float  # in seconds, in bytes, or per second


_SCALES = {Dimension.TIME: SECONDS, Dimension.SIZE: BYTES}
_SUFFIX = re.compile(r"(?P<per>_per)?_(?P<unit>[num]?s|bytes|[kmgt]i?b)$")


def unit_named(name: str, dimension: Dimension | None = None) -> Unit | None:
    """Return the unit of this name, in any case, unless it is of another dimension than the one given."""
    name = name.lower()
    for candidate, scales in _SCALES.items():
        if name in scales and dimension in (None, candidate):
            return Unit(candidate, scales[name])
    return None


def unit_of_column(column: str) -> Unit | None:
    """Return the unit that ends a column's name, as in `step_ms`, `peak_bytes` or `tokens_per_s`."""
    if not (suffix := _SUFFIX.search(column)):
        return None
    if suffix["per"]:
        return Unit(Dimension.RATE, 1) if suffix["unit"] == "s" else None
    return unit_named(suffix["unit"])
