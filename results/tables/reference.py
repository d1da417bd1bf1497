"""This module compares a row's output and speed with its reference's, and computes its cost."""

import math
from dataclasses import replace

from results.columns import COST, Row
from results.store import conditions
from results.store.files import FolderError
from results.store.records import Point, Status, has_random_weights
from results.tables.check import Check, Checker
from results.tables.rows import RANDOM_WEIGHTS, comparable, number, why_untimed


def standalone_cells(point: Point, row: Row) -> Row:
    """Return the cost, and the other cells that do not depend on the reference's row."""
    cells: Row = {"reference": point.reference}
    if point.lossy and has_random_weights(point.weights) and row["status"] == Status.OK:
        cells["quality_note"] = RANDOM_WEIGHTS
    if row.get("latency_s") is not None and not why_untimed(row) and point.traits.ranked:
        cells[COST.name] = point.n_gpus * number(row, "latency_s") / samples(point, row)
    return cells


def samples(point: Point, row: Row) -> float:
    """Return how many samples one run makes."""
    counted = number(row, "samples_per_s") * number(row, "latency_s")
    if 0 < counted < math.inf:
        return counted
    size = point.config.get("workload", {}).get("batch_size")
    return size if isinstance(size, int) and size > 0 else 1


def check_against_control(checker: Checker, point: Point, control: str) -> Row:
    """Return the cells that mark a row as wrong if its output differs from `control`'s, or else no cells."""
    fault = _compare(checker, point, control).wrong
    if not fault:
        return {}
    other = "its reference" if control == point.reference else "a plainer point"
    reason = f"it strays from {other}: {fault}"
    return {"status": Status.WRONG, "reason": reason, "speedup": None, "efficiency": None}


def compared_cells(checker: Checker, point: Point, row: Row, reference: Point, reference_row: Row) -> Row:
    """Return the error and the speedup of a measured row against its reference."""
    cells: Row = {"reference": reference.id}
    if row.get("checked_against") == reference.id:
        cells["reference_error"] = row.get("rel_error")
    else:
        shared = {name: allowed for name, allowed in point.tolerances.items() if name in reference.tolerances}
        errors = _compare(checker, replace(point, tolerances=shared), reference.id).errors
        error = errors.get("rel_error", math.inf)
        cells["reference_error"] = error if math.isfinite(error) else None

    if reference.id == point.baseline:
        cells["reference_speedup"] = row.get("speedup")
    elif comparable(row, reference_row) and _timed_alike(checker, point, reference):
        latency = number(row, "latency_s") or math.nan
        cells["reference_speedup"] = number(reference_row, "latency_s") / latency
    return cells


def _timed_alike(checker: Checker, point: Point, other: Point) -> bool:
    ours = conditions.of(point, checker.states[point.id])
    theirs = conditions.of(other, checker.states[other.id])
    return not conditions.differing(ours, theirs)


def _compare(checker: Checker, point: Point, other: str) -> Check:
    try:
        return checker.compare(point, other)
    except FolderError:  # the row whose output is missing reports that
        return Check()
