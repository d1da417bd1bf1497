"""All that a reader should know before relying on a row's figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from results import units
from results.columns import Row
from results.ranking.ranker import KINDS, Ranker, kind
from results.store.records import Cell, Status
from results.tables.rows import (
    NEEDS_MORE_RANKS,
    RANDOM_WEIGHTS,
    has_lossy_layout,
    is_forecast,
    ranks,
    why_untimed,
)
from results.tables.stats import LAG, NOISE


@dataclass(frozen=True)
class RowWarning:
    """A warning about some rows. Each text may name a cell of the row, as `{straggler_rank}`."""

    applies: Callable[[Row], object]
    summary: str  # for a whole table. The names of the rows follow it
    of_winner: str = ""
    of_rival: str = ""  # if it applies to a row that the winner was set against
    name: str = "{point}"  # of a row in the summary. If this is empty, the summary names none


WARNINGS = [
    RowWarning(
        lambda row: why_untimed(row) == "shared",
        "shared: ranks outnumbered the devices, so the row checks the output but has no speedup",
        name="",
    ),
    RowWarning(
        lambda row: row.get("fp8_emulated") is True,
        "emulated: the device has no FP8, so the row shows its quality but has no speedup",
        name="",
    ),
    RowWarning(lambda row: row.get("noisy"), f"noisy (an interval wider than {NOISE:.0%} of the latency)"),
    RowWarning(
        lambda row: row.get("strangers") is True,
        "a stranger's process was on the GPU, so these times may be too long",
        "a stranger's process was on its GPU",
        "a stranger's process may have slowed a rival",
    ),
    RowWarning(
        lambda row: row.get("neighbours") is True,
        "ran beside other jobs, which share the host's memory, buses and cooling",
        "it ran beside other jobs",
        "a rival ran beside other jobs",
    ),
    RowWarning(
        lambda row: "NET/Socket" in str(row.get("transport")),
        "NCCL went over sockets, not InfiniBand or NVLink, so a faster link would change these times and "
        "their order (the ranks' logs say why)",
        "NCCL went over sockets",
        "NCCL went over sockets for a rival",
    ),
    RowWarning(
        lambda row: row.get("straggler_rank") is not None,
        f"straggling (over {LAG:.0%} behind the others in every repeat)",
        "rank {straggler_rank} straggles",
        name="rank {straggler_rank} of {point}",
    ),
    RowWarning(
        lambda row: row.get("quality_note") and not is_forecast(row),
        f"{RANDOM_WEIGHTS} (PSNR, and the error of lossy layouts)",
        name="",
    ),
]


def of_winner(best: Row, rivals: Sequence[Row], ranker: Ranker, baseline: Row | None = None) -> list[str]:
    """Return the warnings about a row that won, and about the rows that it was set against."""
    others = [*rivals, baseline] if baseline else rivals
    score, found = ranker.score(best), []
    if not is_forecast(best) and score.high - score.low > NOISE * abs(score.value):
        found.append("noisy")
    for warning in WARNINGS:
        if warning.applies(best):
            found.append(warning.of_winner.format_map(best))
        elif any(map(warning.applies, others)):
            found.append(warning.of_rival)
    if rivals and best.get("repeats") == 1:
        found.append("timed once, so the order is unsure")
    return list(filter(None, found))


def of_table(rows: Sequence[Row], limit: int | None = None) -> list[str]:
    """Return a line for each warning that applies to these rows. A line names at most `limit` of them."""
    competing = [row for row in rows if kind(row) in KINDS]
    lines = _without_baseline(rows, limit)
    for warning in WARNINGS:
        if not warning.name and any(map(warning.applies, rows)):
            lines.append(warning.summary)
        elif names := dict.fromkeys(
            warning.name.format_map(row) for row in competing if warning.applies(row)
        ):
            lines.append(f"{warning.summary}: {units.listed(list(names), limit)}")
    return lines


def _without_baseline(rows: Sequence[Row], limit: int | None) -> list[str]:
    """Say which baselines were too large for one rank, and what their rows were checked against instead."""
    ran: dict[Cell, list[Row]] = defaultdict(list)
    for row in sorted(
        (row for row in rows if row["status"] == Status.OK and not is_forecast(row)), key=ranks
    ):
        ran[row["baseline"]].append(row)
    notes = []
    for row in rows:
        if row["status"] in NEEDS_MORE_RANKS and (others := ran.get(row["point"])):
            checks = any(other.get("checked") for other in others)
            smallest = next((other["point"] for other in others if not has_lossy_layout(other)), None)
            notes.append(
                f"the baseline {row['point']} is {row['status']}, so its rows have no speedup, and "
                + (f"are checked against {smallest}" if checks else "none is checked: that takes two layouts")
            )
    more = len(notes) - len(notes[:limit])
    return notes[:limit] + [f"and likewise for {units.counted(more, 'more baseline')}"] * bool(more)
