"""Figures as people read them. A figure that does not apply is an empty string."""

from results.records import Cell


def seconds(value: Cell) -> str:
    if not isinstance(value, int | float):
        return ""
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} µs"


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
