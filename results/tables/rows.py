"""This module builds the row of one point from its records and from its baseline's row."""

import math
import statistics
from collections.abc import Sequence

from results.columns import COLUMNS, COST, TAG_PREFIX, Row, Scope, is_reserved, of_scope
from results.store import code, conditions
from results.store.files import FolderError
from results.store.records import (
    EMULATED,
    FP8_EMULATED,
    NO_ROOM,
    Point,
    RankRecord,
    Status,
    has_random_weights,
)
from results.store.state import State
from results.tables import check
from results.tables.stats import NOISE, median_interval, slowest, straggler

RANDOM_WEIGHTS = "random weights: quality figures are not meaningful"
LOSSY_LAYOUT = "parallel"  # stands for a lossy layout among the keys in `lossy_methods`
NEEDS_MORE_RANKS = (Status.OOM, Status.TIMEOUT)  # the statuses of a baseline that is too large for one rank

_FORECAST_OF = {column.forecasts: column.name for column in of_scope(Scope.FORECAST) if column.forecasts}
_MAXIMUM_OVER_RANKS = (
    "neighbours",
    "strangers",
    "peak_memory_bytes",
    "device_memory_bytes",
    "sent_bytes",
    "weight_bytes",
    "setup_s",
    "warmup_s",
)


def number(row: Row, column: str) -> float:
    """Return a cell as a float, or NaN if it holds no number."""
    cell = row.get(column)
    return float(cell) if isinstance(cell, int | float) else math.nan


def ranks(row: Row) -> int:
    return int(number(row, "n_gpus"))


def is_forecast(row: Row) -> bool:
    return "forecast_speedup" in row


def is_too_large_to_decode(row: Row) -> bool:
    """Return whether the VAE ran out of memory. The row's timings stand, but its pipeline does not fit."""
    return NO_ROOM in str(row.get("decode_error"))


def lossy_methods(row: Row) -> list[str]:
    """Return the keys in which the row gives up quality."""
    return str(row.get("lossy_methods") or "").split()


def has_lossy_layout(row: Row) -> bool:
    """Return whether the row's layout itself gives up quality, as patch parallelism and PipeFusion do."""
    return LOSSY_LAYOUT in lossy_methods(row)


def why_untimed(row: Row) -> str:
    """Return `shared` or `emulated` if that makes the row's time meaningless, or else an empty string."""
    if row.get("shared"):
        return "shared"
    return EMULATED if is_emulated(row) else ""


def is_emulated(row: Row) -> bool:
    """Return whether FP8 or sparse attention ran without the kernels that make it fast."""
    return row.get(FP8_EMULATED) is True or row.get("attention_backend") == EMULATED


def comparable(row: Row, baseline: Row) -> bool:
    """Return whether the ratio of two rows' latencies is a speedup."""
    both_timed = all(each["status"] == Status.OK and not why_untimed(each) for each in (row, baseline))
    return both_timed and row.get("device") == baseline.get("device")


def stored_cells(row: Row) -> Row:
    """Return a row as a table holds it. There, a forecast leaves the measured columns empty."""
    if not is_forecast(row):
        return row
    return row | {_FORECAST_OF[COST.name]: row.get(COST.name)} | dict.fromkeys(_FORECAST_OF)


def build_row(
    checker: check.Checker,
    point: Point,
    baseline: Row | None,
    substitutes: Sequence[str],
    edited: Sequence[str],
) -> Row:
    """Build a point's row, except for the cells that compare it with its reference.

    `baseline` is the row of the point's baseline, or None if the point has none or is one. If the task is too
    large for one rank, `substitutes` are its two smallest exact layouts that ran. `edited` are the source
    files of which the baseline ran another version.
    """
    state = checker.states[point.id]
    row = _common_cells(point, state)
    code_mismatch = _code_mismatch(state, edited)
    if code_mismatch:
        row["mixed_code"] = bool(code.mixed(state.code)) or None
        baseline = None
        substitutes = ()
    is_baseline = point.baseline == point.id and not code_mismatch

    if point.forecast:
        warning = state.records[0].reason if state.status == Status.OK else None
        row["reason"] = code_mismatch or row["reason"] or warning or None
        return row | _forecast_cells(state, baseline, is_baseline)
    if state.status != Status.OK:
        return row

    row |= _measured_cells(point, state.records)
    row |= _check_cells(checker, point, baseline, substitutes, code_mismatch)
    has_ok_baseline = baseline is not None and baseline["status"] == Status.OK
    conditions_mismatch = _conditions_mismatch(checker, point) if has_ok_baseline else ""
    reasons = [state.records[0].reason, str(row["reason"] or ""), conditions_mismatch]
    row["reason"] = "; ".join(filter(None, reasons)) or None
    _add_workload_cells(row, state.records[0])

    if is_baseline:
        baseline = row
    if baseline and comparable(row, baseline) and not conditions_mismatch:
        speedup = float(baseline["latency_s"] or 0) / float(row["latency_s"] or "nan")
        row |= {"speedup": speedup, "efficiency": speedup / point.n_gpus}
    if is_baseline and point.lossy:  # it was compared with itself, and "no error" would be misread
        row["rel_error"] = None
    elif baseline and baseline["status"] == Status.OK:
        quality = checker.pictures(point.id, str(baseline["point"]))
        row["baseline_psnr_db"] = quality.get("reference_psnr_db")
    if has_random_weights(point.weights) and (row.get("image") or not point.exact):
        row["quality_note"] = RANDOM_WEIGHTS
    return row


def _common_cells(point: Point, state: State) -> Row:
    """Return the cells that a row has whatever its status."""
    row: Row = {"point": point.id, **point.labels, "status": state.status, "reason": state.reason or None}
    row |= {"weights": point.weights, "baseline": point.baseline}
    row |= {TAG_PREFIX + name: value for name, value in point.tags.items()}
    row["lossy_methods"] = None
    if not point.skipped:  # a skipped point has no reference, so its lossy keys are not known
        methods = point.lossy if point.exact else [*point.lossy, LOSSY_LAYOUT]
        row["lossy_methods"] = " ".join(methods) or None
        row["exact"] = not methods
    placed = [record for record in state.records if record.device]
    if placed:
        row["device"] = ", ".join(sorted({record.device for record in placed}))
        row["shared"] = any(record.shared for record in placed)
    return row


def _add_workload_cells(row: Row, record: RankRecord) -> None:
    """Add the figures that the workload reported. One that has a reserved name gets a prefix."""
    for name, value in record.columns.items():
        if is_reserved(name):
            row[f"program_{name}"] = value
        elif name not in row or name in COLUMNS:
            row[name] = value


def _code_mismatch(state: State, edited: Sequence[str]) -> str:
    """Return why edited code keeps a finished point from being compared with its baseline, if it does."""
    if state.status != Status.OK:
        return ""
    if mixed := code.mixed(state.code):
        return f"not compared: {', '.join(mixed)} changed while this point ran"
    return f"not compared: its baseline ran another version of {', '.join(edited)}" if edited else ""


def _conditions_mismatch(checker: check.Checker, point: Point) -> str:
    """Return how a point and its baseline were timed under different conditions, if they were."""
    ours = conditions.of(point, checker.states[point.id])
    theirs = conditions.of(point, checker.states[point.baseline or point.id])
    if ours == theirs:
        return ""
    differing = conditions.differing(conditions.unscoped(ours), conditions.unscoped(theirs))
    changes = [f"{name} ({there} there, {here} here)" for name, (here, there) in differing.items()]
    return f"no speedup: its baseline differs in {' and '.join(changes)}" if changes else ""


def _forecast_cells(state: State, baseline: Row | None, is_baseline: bool) -> Row:
    """Return a forecast's cells. They include a latency, an interval and a peak, as a measured row's do."""
    row: Row = {"strangers": None}
    # A point that ran out of memory may still say that it does not fit.
    if state.records and state.status in (Status.OK, Status.OOM) and state.records[0].columns:
        row = state.records[0].columns | {"strangers": state.records[0].strangers}
    one_rank = row if is_baseline else baseline or {}
    speedup = number(one_rank, "forecast_latency_s") / number(row, "forecast_latency_s")
    meaningful = math.isfinite(speedup) and not why_untimed(row)
    row |= {"shared": None, "forecast_speedup": speedup if meaningful else None}
    row |= {measured: row.get(name) for measured, name in _FORECAST_OF.items()}
    if row["latency_low_s"] is None:  # it was forecast without a range
        row["latency_low_s"] = row["latency_high_s"] = row["latency_s"]
    return row


def _measured_cells(point: Point, records: list[RankRecord]) -> Row:
    """Return the timings, the memory and the facts about the machine, combined over the ranks."""
    latencies_by_rank = [record.latencies_s for record in records]
    repeats = slowest(latencies_by_rank)
    median = statistics.median(repeats)
    low, high = median_interval(repeats)
    row: Row = {"latency_s": median, "latency_low_s": low, "latency_high_s": high, "repeats": len(repeats)}
    if len(repeats) > 1:
        row["noisy"] = high - low > NOISE * median
    # Ranks that share a device take turns, and a pipeline's stages end one after another by design.
    if not any(record.shared for record in records) and point.labels.get("pipefusion") in (None, 1):
        row["straggler_rank"] = straggler(latencies_by_rank)
    transports = {name for record in records for name in record.transports}
    row["transport"] = "+".join(sorted(transports)) or None
    row["bus_ids"] = " ".join(record.bus_id for record in records).strip() or None
    threads = records[0].conditions.get(conditions.THREADS, "")
    row["rank_threads"] = int(threads) if threads.isdecimal() else None
    for name in _MAXIMUM_OVER_RANKS:
        values = [getattr(record, name) for record in records]
        row[name] = max([value for value in values if value is not None], default=None)
    return row


def _check_cells(
    checker: check.Checker, point: Point, baseline: Row | None, substitutes: Sequence[str], code_mismatch: str
) -> Row:
    """Check the point's output, and return the cells that give the outcome or say why it is unchecked."""
    records = checker.states[point.id].records
    row: Row = {"checked": False}
    output = checker.output_file(point.id)
    if output.exists():
        row["output"] = f"{checker.folder.home(point.id)}/{output.name}"
    if fault := check.output_fault(point, records):
        return row | {"status": Status.WRONG, "reason": fault}
    saved_by_program = records[0].tolerances  # a program need not save anything
    if not (point.tolerances or saved_by_program):
        return row | {"reason": code_mismatch or "unchecked: this workload saves no output to compare"}

    if point.baseline == point.id or (baseline and baseline["status"] == Status.OK):
        against = point.baseline
    else:
        against = next((other for other in substitutes if other != point.id), None)
    if saved_by_program and against and not checker.states[against].records[0].tolerances:
        return row | {"reason": code_mismatch or f"unchecked: {against} saved no output to compare"}
    try:
        # With nothing else to use, comparing the output with itself still shows that it can be read.
        result = checker.compare(point, against or point.id)
    except FolderError as error:
        if against and "output" in row and not checker.output_file(against).exists():
            return row | {"reason": f"unchecked: the output of {against} has been deleted"}
        return row | {"status": Status.FAILED, "reason": str(error)}

    if code_mismatch:
        return row | {"reason": code_mismatch}
    if baseline and baseline["status"] in NEEDS_MORE_RANKS and not against:
        return row  # the baseline's row gives the reason
    if not against:
        cause = f"its baseline is {baseline['status']}" if baseline else "the sweep has no one-rank point"
        return row | {"reason": f"unchecked: {cause}"}
    if result.wrong and point.id in substitutes[:1]:  # of two substitutes that differ, the larger is blamed
        return row | {"reason": f"unchecked: {result.wrong}"}
    row |= {"checked": result.checked, "checked_against": against, **result.errors}
    if result.wrong:
        row |= {"status": Status.WRONG, "reason": result.wrong}
    return row
