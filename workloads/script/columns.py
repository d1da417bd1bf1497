"""This module names the columns that a program fills, and reads the unit that a column's name states."""

import re
from enum import StrEnum
from typing import NamedTuple

from parallel.layout import AXES
from results.columns import COLUMNS, is_reserved
from results.store.traits import Objective
from results.units import BYTES, SECONDS
from workloads.config import PointConfig

LATENCY, PEAK = "latency_s", "peak_memory_bytes"  # the built-in columns that a program may fill
WALL, SOURCE = "wall_s", "latency_source"

_TAKEN = ("degree", *AXES, *Objective.INTERVAL, WALL, SOURCE)
_FILLABLE = (LATENCY, PEAK, "samples_per_s", "tflops")  # a metrics file may fill these built-in columns


def is_taken(column: str) -> bool:
    """Return whether this name belongs to a built-in column that no pattern may fill."""
    return column in _TAKEN or (is_reserved(column) and column not in _FILLABLE)


def metric_column(key: str) -> str:
    """Return the column for a key of a metrics file. A key that clashes with a built-in gets a prefix."""
    section, _, rest = key.partition(".")
    is_config_key = key in PointConfig.FIELDS or (rest and section in (*PointConfig.FIELDS, "tags"))
    clashes = key in _TAKEN or (key in COLUMNS and key not in _FILLABLE) or is_config_key
    return f"program_{key}" if clashes else key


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
    """Return the unit of this name, ignoring case. Return None if it is unknown or of another dimension."""
    name = name.lower()
    for candidate, scales in _SCALES.items():
        if name in scales and dimension in (None, candidate):
            return Unit(candidate, scales[name])
    return None


def unit_of_column(column: str) -> Unit | None:
    """Return the unit that ends a column's name, as in `step_ms`, `peak_bytes` or `tokens_per_s`."""
    suffix = _SUFFIX.search(column)
    if not suffix:
        return None
    if suffix["per"]:
        return Unit(Dimension.RATE, 1) if suffix["unit"] == "s" else None
    return unit_named(suffix["unit"])
