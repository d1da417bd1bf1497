"""This module parses and formats quantities with units. An empty cell is formatted as an empty string."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from results.columns import Cell


def _by_name(scales: dict[str, float]) -> dict[str, float]:
    """Expand keys that list several spellings of a unit into one key for each spelling."""
    return {name: scale for names, scale in scales.items() for name in names.split()}


SECONDS = _by_name(
    {
        "ns nsec nsecs nanosec nanosecs nanosecond nanoseconds": 1e-9,
        "us µs μs usec usecs micro microsec microsecs microsecond microseconds": 1e-6,
        "ms msec msecs milli millis millisec millisecs millisecond milliseconds": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "week weeks": 604_800,
    }
)
BYTES = _by_name(
    {
        "b byte bytes": 1,
        "kb kilobytes": 1000,
        "mb megabytes": 1000**2,
        "gb gigabytes": 1000**3,
        "tb terabytes": 1000**4,
        # du, Slurm and GNU time mean powers of 1,024 by a single letter, and by kbytes.
        "kib ki k kbytes": 1024,
        "mib mi m": 1024**2,
        "gib gi g": 1024**3,
        "tib ti t": 1024**4,
    }
)
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\W\d]*)\s*", re.I)


def parse(text: str, scales: Mapping[str, float]) -> float:
    """Return the value of text such as "500ms" in the base unit of `scales`, or NaN if it is invalid."""
    found = _QUANTITY.fullmatch(text)
    return float(found[1]) * scales.get(found[2].lower(), math.nan) if found else math.nan


def label(value: Cell) -> str:
    """Format a config value. Text is quoted if it has spaces or characters that would not show."""
    if isinstance(value, str) and (" " in value or not value.isprintable()):
        return repr(value)
    return "" if value is None else str(value)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or the plural, as in "2 ranks"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], limit: int | None) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    more = len(names) - len(names[:limit])
    return ", ".join(names[:limit]) + (f" and {more} more" if more else "")


def seconds(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} µs"


def interval(low: Cell, high: Cell) -> str:
    """Format a range of times, as in "1.10–2.10 s". A unit that both ends share is written once."""
    start, end = seconds(low), seconds(high)
    if not start:
        return ""
    figure, _, unit = start.partition(" ")
    if end.endswith(f" {unit}"):
        start = figure
    return f"{start}–{end}"


def size(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= scale:
            return f"{value / scale:.1f} {unit}"
    return f"{value:.0f} B"


def ratio(value: Cell) -> str:
    return f"{value:.2f}×" if isinstance(value, int | float) else ""


def error(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:.1e}" if value else "0"


def rate(value: Cell) -> str:
    """Format a number with three significant digits, but with no exponent if it is large."""
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:#.3g}"


def percent(value: Cell) -> str:
    return f"{value:.0%}" if isinstance(value, int | float) else ""


def decibels(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    return "identical" if value == math.inf else f"{value:.1f} dB"
