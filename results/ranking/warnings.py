"""This module words the warnings that a reader should see before relying on a winner or on a table."""

from collections import defaultdict
from collections.abc import Sequence

from results import units
from results.columns import Cell, Row
from results.ranking.ranker import KINDS, Ranker, kind
from results.store.records import Status
from results.tables.row_warnings import WARNINGS
from results.tables.rows import NEEDS_MORE_RANKS, has_lossy_layout, is_forecast, ranks
from results.tables.stats import NOISE


def of_winner(best: Row, rivals: Sequence[Row], ranker: Ranker, baseline: Row | None = None) -> list[str]:
    """Return a sentence for each warning about a winning row, or about the rows that it was compared with."""
    others = [*rivals, baseline] if baseline else rivals
    score = ranker.score(best)
    sentences = []
    if not is_forecast(best) and score.high - score.low > NOISE * abs(score.value):
        sentences.append("Its measurements are noisy.")
    for warning in WARNINGS:
        if warning.applies(best):
            sentences.append(warning.of_winner.format_map(best))
        elif any(map(warning.applies, others)):
            sentences.append(warning.of_rival)
    if rivals and best.get("repeats") == 1:
        sentences.append("It was timed once, so the order is unsure.")
    return list(filter(None, sentences))


def of_table(rows: Sequence[Row], limit: int | None = None) -> list[str]:
    """Return a sentence for each warning that applies to these rows. Each names at most `limit` of them."""
    competing = [row for row in rows if kind(row) in KINDS]
    sentences = _missing_baselines(rows, limit)
    for warning in WARNINGS:
        candidates = competing if "{rows}" in warning.under_table else rows
        names = dict.fromkeys(warning.row_name.format_map(row) for row in candidates if warning.applies(row))
        if names:
            sentences.append(warning.under_table.format(rows=units.listed(list(names), limit)))
    return sentences


def _missing_baselines(rows: Sequence[Row], limit: int | None) -> list[str]:
    """Say which baselines were too large for one rank, and what their rows were checked against instead."""
    measured = [row for row in rows if row["status"] == Status.OK and not is_forecast(row)]
    by_baseline: dict[Cell, list[Row]] = defaultdict(list)
    for row in sorted(measured, key=ranks):
        by_baseline[row["baseline"]].append(row)
    sentences = []
    for row in rows:
        layouts = by_baseline.get(row["point"])
        if row["status"] not in NEEDS_MORE_RANKS or not layouts:
            continue
        if any(layout.get("checked") for layout in layouts):
            smallest = next((layout["point"] for layout in layouts if not has_lossy_layout(layout)), None)
            checks = f"They are checked against {smallest}."
        else:
            checks = "None is checked, since that takes two exact layouts."
        sentences.append(
            f"The baseline {row['point']} is {row['status']}, so its rows have no speedup. {checks}"
        )
    shown = sentences[:limit]
    if len(shown) < len(sentences):
        shown.append(f"The same holds for {units.counted(len(sentences) - len(shown), 'more baseline')}.")
    return shown
