"""Figures as people write and read them. A figure that does not apply is shown as an empty string."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from results.columns import Cell


def _by_name(scales: dict[str, float]) -> dict[str, float]:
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
        # A letter alone is as du and Slurm mean it, and GNU time's kbytes are of 1,024.
        "kib ki k kbytes": 1024,
        "mib mi m": 1024**2,
        "gib gi g": 1024**3,
        "tib ti t": 1024**4,
    }
)
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\W\d]*)\s*", re.I)


def parse(text: str, scales: Mapping[str, float]) -> float:
    """Return a number times the scale of the unit that follows it, in any case, or else NaN."""
    found = _QUANTITY.fullmatch(text)
    return float(found[1]) * scales.get(found[2].lower(), math.nan) if found else math.nan


def label(value: Cell) -> str:
    """A config value in a cell. Text is quoted where its edges or its characters would not show."""
    if isinstance(value, str) and (" " in value or not value.isprintable()):
        return repr(value)
    return "" if value is None else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], limit: int | None) -> str:
    more = len(names) - len(names[:limit])
    return ", ".join(names[:limit]) + (f" and {more} more" if more else "")


def seconds(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} µs"


def interval(low: Cell, high: Cell) -> str:
    start, end = seconds(low), seconds(high)
    figure, _, unit = start.partition(" ")
    return f"{figure if end.endswith(f' {unit}') else start}–{end}" if start else ""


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
    """A number as people read it. Three significant digits, and no exponent for a large figure."""
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:#.3g}"


def percent(value: Cell) -> str:
    return f"{value:.0%}" if isinstance(value, int | float) else ""


def decibels(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    return "identical" if value == math.inf else f"{value:.1f} dB"
