"""Reads a number from a program's text, with its unit."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from results.store.records import Cell

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_BYTES = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_RATE = "it/s"  # a progress bar turns from s/it to this once a step takes under a second
# A word before `=` or `:` names the next figure, as in `step 0.5 min=0.4`.
_UNIT = r"[ \t]*(?P<unit>it/s|[^\W\d]+)\b(?![=:])"
_QUANTITY = re.compile(rf"\s*(?P<number>[-+]?[\d.]+(?:[eE][-+]?\d+)?)(?:{_UNIT}(?:/\w+)?)?\s*")


class Value(NamedTuple):
    cell: Cell
    has_unit: bool = False


def read(column: str, text: str, following: str = "") -> Value:
    """`text` as a number, if it is one. A column named `*_s` is in seconds, and `*_bytes` in bytes.

    The unit ends `text`, or starts what is `following` it.
    """
    is_time = column.endswith("_s") and not column.endswith("_per_s")
    units: Mapping[str, float] = _SECONDS if is_time else _BYTES if column.endswith("_bytes") else {}
    found = _QUANTITY.fullmatch(text)
    if not (units and found) or isinstance(amount := number(found["number"]), str):
        return Value(number(text))
    beside = re.match(_UNIT, following)
    unit = (found["unit"] or (beside["unit"] if beside else "")).lower()
    if unit in units:
        return Value(amount * units[unit] if is_time else round(amount * units[unit]), True)
    if is_time and unit == _RATE and amount:
        return Value(1 / amount, True)
    return Value(text if found["unit"] else amount)


def number(text: str) -> int | float | str:
    """The text as a number, if it is a finite one."""
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    try:
        return value if math.isfinite(value := float(text)) else text
    except ValueError:
        return text
