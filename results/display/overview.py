"""This module sums up a sweep that has too many points to print row by row."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from results import units
from results.columns import Row
from results.store.records import Cell, Status

MOST_POINTS = 200  # of a sweep that is printed in full
MOST_TASKS = 5  # whose verdicts an overview prints
_MOST_REASONS = 5  # of one status


def counts(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Return a table of how many points have each status, with a row for each workload and model."""
    found: dict[tuple[Cell, Cell], Counter[Cell]] = defaultdict(Counter)
    for row in rows:
        found[row["workload"], row.get("model")][row["status"]] += 1
    return [
        {"workload": units.label(workload), "model": units.label(model), "points": str(statuses.total())}
        | {str(status): str(statuses[status] or "") for status in Status}
        for (workload, model), statuses in found.items()
    ]


def reasons(rows: Sequence[Row]) -> list[str]:
    """Return a line for each of the commonest reasons of each status, with some of its points."""
    found: dict[Cell, dict[Cell, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["reason"]:
            found[row["status"]][row["reason"]].append(str(row["point"]))
    lines = []
    for status, points in found.items():
        commonest = sorted(points, key=lambda reason: -len(points[reason]))
        for reason in commonest[:_MOST_REASONS]:
            lines.append(f"{len(points[reason])} {status} ({units.listed(points[reason], 2)}): {reason}")
        rest = sum(len(points[reason]) for reason in commonest[_MOST_REASONS:])
        if rest:
            lines.append(f"{rest} {status} with other reasons")
    return lines
