"""This module words the sentences over and under a forecast's table."""

from collections import Counter
from collections.abc import Iterable, Sequence

from results import units
from results.columns import Cell, Row
from results.ranking.ranker import KINDS, TOO_LARGE, interval, kind


def preface(rows: Sequence[Row]) -> list[str]:
    """Return sentences that say that these figures are a forecast, and for which hardware."""
    devices = _distinct(row.get("device") for row in rows)
    memory = _distinct(units.size(row.get("forecast_card_bytes")) for row in rows)
    links = _distinct(row.get("forecast_link") for row in rows)
    facts = [
        devices and f"It was made on {devices}.",
        memory and f"A GPU is taken to have {memory}.",
        links and f"The link is {links}.",
    ]
    lines = ["This is a forecast: these layouts were not measured, and no output was checked."]
    if any(facts):
        lines.append(" ".join(filter(None, facts)))
    return lines + corrections(rows)


def _distinct(cells: Iterable[Cell]) -> str:
    return " or ".join(dict.fromkeys(str(cell) for cell in cells if cell))


def corrections(rows: Iterable[Row]) -> list[str]:
    """Return sentences about what a forecast learned from a real sweep, and how many points lack that."""
    counts = Counter(row.get("forecast_learned") for row in rows if row.get("forecast_link"))
    lines = [f"Learned {correction}." for correction in counts if correction]
    if lines and counts[None]:
        points = units.counted(counts[None], "point")
        lines.append(f"The correction misses {points}, added since or on another link.")
    return lines


def legend(rows: Sequence[Row]) -> list[str]:
    """Return sentences that explain the words in a forecast's table."""
    kinds = Counter(map(kind, rows))
    lines = []
    if any(row.get("forecast_bubble_s") for row in rows):
        lines.append("The forecast is compute + comm. The bubble is the part of compute in which ranks idle.")
    if any(low < high for low, high in map(interval, rows)):
        lines.append("A range runs from the best case to the worst. Layouts whose ranges overlap are a tie.")
    if any(row.get("forecast_given") for row in rows):
        lines.append("A row marked given was run for real, and the forecast learned from that run.")
    if kinds[TOO_LARGE]:
        judged = units.counted(kinds[TOO_LARGE] + sum(kinds[name] for name in KINDS), "point")
        lines.append(f"{kinds[TOO_LARGE]} of {judged} would be {TOO_LARGE} for the GPU, less its headroom.")
    if kinds["oom"]:
        points = units.counted(kinds["oom"], "point")
        lines.append(f"{points} did not fit the device that made the forecast (oom), but may fit the GPU.")
    return lines
