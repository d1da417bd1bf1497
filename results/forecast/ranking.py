"""Which layout a forecast would choose, for each work and number of ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from results import units
from results.analysis.verdict import BOUND, MIXED_CODE, Choice, Contest, disturbances, is_bound, is_lossy
from results.analysis.work import WorkGroup, row_name
from results.store.records import Cell, Status
from results.tables.rows import Row, number, ranks, why_untimed

KINDS = ("exact", "approximate")
TOO_LARGE = "too large"
UNCORRECTED = "not corrected"  # in a forecast whose other points are, so `learn` must be run again


def kind(row: Row) -> str:
    """One of `KINDS`, `TOO_LARGE`, `UNCORRECTED`, `emulated`, or the status of a row that has no forecast."""
    if row.get("forecast_fits") is False:
        return TOO_LARGE
    if row["status"] != Status.OK:
        return str(row["status"])
    if row.get("mixed_code"):
        return MIXED_CODE
    if row.get("forecast_corrected") is False:
        return UNCORRECTED
    if untimed := why_untimed(row):
        return untimed
    if is_bound(row):
        return BOUND
    return "approximate" if is_lossy(row) else "exact"


def latency(row: Row) -> float:
    return number(row, "forecast_latency_s")


def interval(row: Row) -> tuple[float, float]:
    """From the best case to the worst. An earlier release forecast one figure."""
    if row.get("forecast_latency_low_s") is None:
        return latency(row), latency(row)
    return number(row, "forecast_latency_low_s"), number(row, "forecast_latency_high_s")


def beats(row: Row, other: Row) -> bool:
    """Whether its worst case is faster than the other's best."""
    return interval(row)[1] < interval(other)[0]


def could_win(rows: Iterable[Row]) -> list[Row]:
    """Those with a range, whose best case no other's worst case beats."""
    rows = list(rows)
    surest = min(rows, key=lambda row: interval(row)[1])
    return [row for row in rows if row.get("forecast_latency_low_s") is not None and not beats(surest, row)]


def is_given(row: Row) -> bool:
    """Whether the forecast learned from a real run of this very point."""
    return bool(row.get("forecast_given"))


def show_interval(row: Row) -> str:
    low, high = interval(row)
    return units.interval(low, high) if low < high else ""


def contests(group: WorkGroup) -> list[Contest]:
    groups: dict[int, list[Row]] = defaultdict(list)
    for row in group.rows:
        if row["status"] != Status.SKIPPED:
            groups[ranks(row)].append(row)
    return [_contest(count, rows) for count, rows in sorted(groups.items())]


def _contest(ranks: int, rows: list[Row]) -> Contest:
    fields: dict[str, list[Row]] = defaultdict(list)
    for row in sorted((row for row in rows if kind(row) in KINDS), key=latency):
        fields[kind(row)].append(row)
    exact = fields["exact"][0] if "exact" in fields else None
    choices = [_choice(fields[name], exact) for name in KINDS if name in fields]
    return Contest(ranks, None, choices, Counter(kind(row) for row in rows if kind(row) not in KINDS))


def _choice(rivals: list[Row], exact: Row | None) -> Choice:
    row, *others = rivals
    alone = latency(row) * number(row, "forecast_speedup")
    slower = interval(row)[0] > alone
    remarks = {
        "its error is not forecast": is_lossy(row),
        "would be slower than exact": exact and beats(exact, row),
        "a tie with exact": exact and exact is not row and not (beats(exact, row) or beats(row, exact)),
        "would be slower than one rank": slower and ranks(row) > 1,
        "may be slower than one rank": not slower and ranks(row) > 1 and interval(row)[1] > alone,
    }
    ties = [other for other in others if not beats(row, other)]
    return Choice(kind(row), row, ties, [text for text, holds in remarks.items() if holds])


def describe(choice: Choice, settings: Sequence[str]) -> str:
    row = choice.row
    speedup = units.ratio(row.get("forecast_speedup")) if row["baseline"] != row["point"] else ""
    memory = units.size(row.get("forecast_peak_memory_bytes"))
    within = f" ({show_interval(row)})" if show_interval(row) else ""
    figures = [f"would take {units.seconds(latency(row))}{within}", speedup and f"speedup {speedup}", memory]
    return f"{row_name(row, settings)}: {', '.join(filter(None, figures))}"


def preface(rows: Sequence[Row]) -> list[str]:
    """What these figures are, and what they rest on."""
    basis: dict[str, list[Cell]] = {
        "Device": [row.get("device") for row in rows],
        "Link": [row.get("forecast_link") for row in rows],
        "GPU memory": [units.size(row.get("forecast_card_bytes")) for row in rows],
    }
    named = {name: dict.fromkeys(str(cell) for cell in cells if cell) for name, cells in basis.items()}
    facts = " ".join(f"{name}: {', '.join(values)}." for name, values in named.items() if values)
    warning = "Forecast: these layouts were not measured, and no output was checked."
    return list(filter(None, [warning, facts, *lessons(rows)]))


def lessons(rows: Iterable[Row]) -> list[str]:
    """What a forecast has learned from a real sweep, and how many of its layouts have not."""
    said = Counter(row.get("forecast_learned") for row in rows if row.get("forecast_link"))
    lines = [f"Learned {lesson}." for lesson in said if lesson]
    if lines and said[None]:
        lines.append(f"Not corrected: {units.counted(said[None], 'point')}, added since or on another link.")
    return lines


def cautions(rows: Sequence[Row], limit: int | None = None) -> list[str]:
    """What a reader of a forecast should know. A line names at most `limit` points."""
    kinds = Counter(map(kind, rows))
    notes = disturbances(rows, "forecasts", limit)
    if any(row.get("forecast_bubble_s") for row in rows):
        notes.append(
            "latency is compute + comm; the bubble is the part of compute in which the busiest rank idles"
        )
    if any(map(show_interval, rows)):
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
