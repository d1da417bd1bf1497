"""The units in which programs report times and sizes, and the unit that a column's name states."""

import re
from enum import StrEnum
from typing import NamedTuple


class Dimension(StrEnum):
    TIME = "time"
    SIZE = "size"
    RATE = "rate"


class Unit(NamedTuple):
    dimension: Dimension
    scale: float  # in seconds, in bytes, or per second


_SECONDS = {
    "ns nsec nsecs nanosec nanosecs nanosecond nanoseconds": 1e-9,
    "us µs μs usec usecs micro microsec microsecs microsecond microseconds": 1e-6,
    "ms msec msecs milli millis millisec millisecs millisecond milliseconds": 1e-3,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "week weeks": 604_800,
}
_BYTES = {
    "b byte bytes": 1,
    "kb kilobytes": 1000,
    "mb megabytes": 1000**2,
    "gb gigabytes": 1000**3,
    "tb terabytes": 1000**4,
    "kib ki kbytes": 1024,  # GNU time's kbytes are of 1,024
    "mib mi": 1024**2,
    "gib gi": 1024**3,
    "tib ti": 1024**4,
}
_UNITS = {
    name: Unit(dimension, scale)
    for dimension, scales in ((Dimension.TIME, _SECONDS), (Dimension.SIZE, _BYTES))
    for names, scale in scales.items()
    for name in names.split()
}
_SUFFIX = re.compile(r"(?P<per>_per)?_(?P<unit>[num]?s|bytes|[kmgt]i?b)$")


def named(name: str, dimension: Dimension | None = None) -> Unit | None:
    """Return the unit of this name, in any case, unless it is of another dimension than the one given."""
    name = name.lower()
    if dimension == Dimension.SIZE and name in ("k", "m", "g", "t"):  # as du and Slurm write them
        name += "ib"
    unit = _UNITS.get(name)
    return unit if unit and dimension in (None, unit.dimension) else None


def of_column(column: str) -> Unit | None:
    """Return the unit that ends a column's name, as in `step_ms`, `peak_bytes` or `tokens_per_s`."""
    if not (suffix := _SUFFIX.search(column)):
        return None
    if suffix["per"]:
        return Unit(Dimension.RATE, 1) if suffix["unit"] == "s" else None
    return named(suffix["unit"])
