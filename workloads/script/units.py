"""The units in which programs report times and sizes, and the unit that a column's name states."""

import re
from enum import StrEnum
from typing import NamedTuple

from results.units import BYTES, SECONDS


class Dimension(StrEnum):
    TIME = "time"
    SIZE = "size"
    RATE = "rate"


class Unit(NamedTuple):
    dimension: Dimension
    scale: float  # in seconds, in bytes, or per second


_SCALES = {Dimension.TIME: SECONDS, Dimension.SIZE: BYTES}
_SUFFIX = re.compile(r"(?P<per>_per)?_(?P<unit>[num]?s|bytes|[kmgt]i?b)$")


def named(name: str, dimension: Dimension | None = None) -> Unit | None:
    """Return the unit of this name, in any case, unless it is of another dimension than the one given."""
    name = name.lower()
    for candidate, scales in _SCALES.items():
        if name in scales and dimension in (None, candidate):
            return Unit(candidate, scales[name])
    return None


def of_column(column: str) -> Unit | None:
    """Return the unit that ends a column's name, as in `step_ms`, `peak_bytes` or `tokens_per_s`."""
    if not (suffix := _SUFFIX.search(column)):
        return None
    if suffix["per"]:
        return Unit(Dimension.RATE, 1) if suffix["unit"] == "s" else None
    return named(suffix["unit"])
