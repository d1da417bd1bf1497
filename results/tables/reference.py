"""A row against its work's reference: how far its output is, how much faster, and how good its pictures."""

import math
from dataclasses import replace

from results.columns import Row
from results.store import conditions
from results.store.files import FolderError
from results.store.records import Point, Status, has_random_weights
from results.tables.check import Check, Checker
from results.tables.rows import LOSSY_LAYOUT, RANDOM_WEIGHTS, comparable, number, why_untimed


def own_cells(point: Point, row: Row) -> Row:
    """What follows from the row alone."""
    methods = [*point.lossy, *[LOSSY_LAYOUT] * (not point.exact)]
    cells: Row = {"reference": point.reference, "lossy_methods": " ".join(methods) or None}
    if point.lossy and has_random_weights(point.weights) and row["status"] == Status.OK:
        cells["quality_note"] = RANDOM_WEIGHTS
    if row.get("latency_s") is not None and not why_untimed(row) and point.traits.ranked:
        cells["gpu_seconds_per_sample"] = point.n_gpus * number(row, "latency_s") / samples(point, row)
    return cells


def samples(point: Point, row: Row) -> float:
    """How many samples one run makes."""
    if 0 < (counted := number(row, "samples_per_s") * number(row, "latency_s")) < math.inf:
        return counted
    size = point.config.get("workload", {}).get("batch_size")
    return size if isinstance(size, int) and size > 0 else 1


def strayed(checker: Checker, point: Point, control: str) -> Row:
    """The cells of a wrong row, if its output is past a tolerance from its control's."""
    if not (wrong := _compare(checker, point, control).wrong):
        return {}
    reason = f"it strays from {'its reference' if control == point.reference else 'a plainer point'}: {wrong}"
    return {"status": Status.WRONG, "reason": reason, "speedup": None, "efficiency": None}


def against(checker: Checker, point: Point, row: Row, reference: Point, theirs: Row) -> Row:
    """The cells of a measured row, given its reference's point and row."""
    cells: Row = {"reference": reference.id}
    if row.get("checked_against") == reference.id:
        cells["reference_error"] = row.get("rel_error")
    else:
        shared = {name: allowed for name, allowed in point.tolerances.items() if name in reference.tolerances}
        errors = _compare(checker, replace(point, tolerances=shared), reference.id).errors
        error = errors.get("rel_error", math.inf)
        cells["reference_error"] = error if math.isfinite(error) else None
    timed = [conditions.of(one, checker.states[one.id]) for one in (point, reference)]
    if reference.id == point.baseline:
        cells["reference_speedup"] = row.get("speedup")
    elif comparable(row, theirs) and not conditions.differing(*timed):
        cells["reference_speedup"] = number(theirs, "latency_s") / (number(row, "latency_s") or math.nan)
    return cells | checker.pictures(point.id, reference.id)


def _compare(checker: Checker, point: Point, other: str) -> Check:
    try:
        return checker.compare(point, other)
    except FolderError:  # the row whose output is missing says so
        return Check()
