"""What a reader of a forecast's table is told besides its figures."""

from collections import Counter
from collections.abc import Iterable, Sequence

from results import units
from results.columns import Row
from results.ranking.ranker import KINDS, TOO_LARGE, interval, kind
from results.store.records import Cell


def preface(rows: Sequence[Row]) -> list[str]:
    """Say what these figures are, and what they rest on."""
    basis: dict[str, list[Cell]] = {
        "Device": [row.get("device") for row in rows],
        "Link": [row.get("forecast_link") for row in rows],
        "GPU memory": [units.size(row.get("forecast_card_bytes")) for row in rows],
    }
    named = {name: dict.fromkeys(str(cell) for cell in cells if cell) for name, cells in basis.items()}
    facts = " ".join(f"{name}: {', '.join(values)}." for name, values in named.items() if values)
    warning = "Forecast: these layouts were not measured, and no output was checked."
    return list(filter(None, [warning, facts, *corrections(rows)]))


def corrections(rows: Iterable[Row]) -> list[str]:
    """Say what a forecast has learned from a real sweep, and how many of its layouts have not."""
    counts = Counter(row.get("forecast_learned") for row in rows if row.get("forecast_link"))
    lines = [f"Learned {lesson}." for lesson in counts if lesson]
    if lines and counts[None]:
        lines.append(
            f"Not corrected: {units.counted(counts[None], 'point')}, added since or on another link."
        )
    return lines


def legend(rows: Sequence[Row]) -> list[str]:
    """Explain the words in a forecast's table."""
    kinds, notes = Counter(map(kind, rows)), []
    if any(row.get("forecast_bubble_s") for row in rows):
        notes.append(
            "latency is compute + comm; the bubble is the part of compute in which the busiest rank idles"
        )
    if any(low < high for low, high in map(interval, rows)):
        notes.append("range: from the best case to the worst; layouts whose ranges overlap are a tie")
    if too_large := kinds[TOO_LARGE]:
        judged = too_large + sum(kinds[name] for name in KINDS)
        notes.append(
            f"{TOO_LARGE}: {too_large} of {units.counted(judged, 'point')} would not fit the GPU, "
            "less its headroom"
        )
    if unknown := kinds["oom"]:
        notes.append(f"oom: {unknown} did not fit the device that made the forecast, but may fit the GPU")
    return notes
