"""A row against its work's reference: how far its output is, how much faster, and how good its pictures."""

import math
from dataclasses import replace
from functools import partial

from results.store.folder import FolderError, SweepFolder
from results.store.memo import Memo
from results.store.records import Cell, Point, RankRecord, Status, has_random_weights
from results.tables import check, quality
from results.tables.rows import RANDOM_WEIGHTS, Row, comparable, number, why_untimed

STALE = "stale"


def own_cells(point: Point, row: Row) -> Row:
    """What follows from the row alone."""
    methods = [*point.lossy, *[STALE] * (not point.exact)]
    cells: Row = {"reference": point.reference, "lossy_methods": " ".join(methods) or None}
    if point.lossy and has_random_weights(point.weights) and row["status"] == Status.OK:
        cells["quality_note"] = RANDOM_WEIGHTS
    if row.get("latency_s") is not None and not why_untimed(row) and point.traits.ranked:
        cells["gpu_seconds"] = point.n_gpus * number(row, "latency_s") / samples(point, row)
    return cells


def samples(point: Point, row: Row) -> float:
    """How many samples one run makes."""
    if 0 < (counted := number(row, "samples_per_s") * number(row, "latency_s")) < math.inf:
        return counted
    size = point.config.get("workload", {}).get("batch_size")
    return size if isinstance(size, int) and size > 0 else 1


def strayed(folder: SweepFolder, point: Point, record: RankRecord, control: str, memo: Memo) -> Row:
    """The cells of a wrong row, if its output is past a tolerance from its control's."""
    if not (wrong := _compare(folder, point, record, control, memo).wrong):
        return {}
    reason = f"it strays from {'its reference' if control == point.reference else 'a plainer point'}: {wrong}"
    return {"status": Status.WRONG, "reason": reason, "speedup": None, "efficiency": None}


def against(
    folder: SweepFolder, point: Point, row: Row, record: RankRecord, reference: Point, theirs: Row, memo: Memo
) -> Row:
    """The cells of a measured row, given its reference's point and row."""
    cells: Row = {"reference": reference.id}
    if row.get("checked_against") == reference.id:
        cells["reference_error"] = row.get("rel_error")
    else:
        shared = {name: allowed for name, allowed in point.tolerances.items() if name in reference.tolerances}
        error = _compare(folder, replace(point, tolerances=shared), record, reference.id, memo).errors.get(
            "rel_error", math.inf
        )
        cells["reference_error"] = error if math.isfinite(error) else None
    if comparable(row, theirs):
        cells["reference_speedup"] = number(theirs, "latency_s") / (number(row, "latency_s") or math.nan)
    return cells | _quality(folder, row.get("image"), theirs.get("image"), memo)


def _compare(folder: SweepFolder, point: Point, record: RankRecord, other: str, memo: Memo) -> check.Check:
    try:
        if record.tolerances:
            return check.compare_saved(folder, point, other, record.tolerances, memo)
        return check.compare(folder, point, other, memo)
    except FolderError:  # the row whose output is missing says so
        return check.Check()


def _quality(folder: SweepFolder, image: Cell, theirs: Cell, memo: Memo) -> Row:
    if not (isinstance(image, str) and isinstance(theirs, str)):
        return {}
    files = [f"{folder.path}/{path}" for one in (image, theirs) for path in (one, quality.home(one))]
    return memo.get(f"quality {image} {theirs}", files, partial(quality.measure, folder, image, theirs))
