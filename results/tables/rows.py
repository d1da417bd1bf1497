"""One point's row, from its records and its baseline's row."""

import math
import statistics
from collections.abc import Sequence

from results.columns import COLUMNS, Row, Scope, is_reserved, of_scope
from results.store import code, conditions
from results.store.files import FolderError
from results.store.records import Point, RankRecord, Status, has_random_weights
from results.store.state import State
from results.tables import check
from results.tables.stats import NOISE, median_interval, slowest, straggler

RANDOM_WEIGHTS = "random weights: quality figures are not meaningful"
LOSSY_LAYOUT = "parallel"  # stands for a lossy layout among the keys in `lossy_methods`
NEEDS_MORE_RANKS = (Status.OOM, Status.TIMEOUT)  # the statuses of a baseline whose work needs more ranks
_FORECASTS = {column.forecasts: column.name for column in of_scope(Scope.FORECAST) if column.forecasts}
_NOT_MEASURED: Row = dict.fromkeys([*_FORECASTS, "gpu_seconds_per_sample"])


def build_row(
    checker: check.Checker,
    point: Point,
    baseline: Row | None,
    substitutes: Sequence[str],
    edited: Sequence[str],
) -> Row:
    """Build a point's row.

    `baseline` is the row of the point's baseline, unless it has none or is one. If one rank was too little
    for the work, `substitutes` are its two smallest exact layouts that ran. `edited` are the sources that its
    baseline ran in another version.
    """
    state = checker.states[point.id]
    row: Row = {"point": point.id, **point.labels, "status": state.status, "reason": state.reason or None}
    row |= {"weights": point.weights, "baseline": point.baseline}
    if not point.skipped:
        row["exact"] = point.exact and not point.lossy
    if placed := [record for record in state.records if record.device]:
        row["device"] = ", ".join(sorted({record.device for record in placed}))
        row["shared"] = any(record.shared for record in placed)
    if apart := _other_code(state, edited):
        row["mixed_code"] = bool(code.mixed(state.code)) or None
        baseline, substitutes = None, ()
    if point.forecast:
        alone = point.baseline == point.id and not apart
        doubt = state.records[0].reason if state.status == Status.OK else None
        row["reason"] = apart or row["reason"] or doubt or None
        return row | _forecast(state, None if alone else baseline or {})
    if state.status != Status.OK:
        return row

    row |= _measurements(state.records) | _proof(checker, point, baseline, substitutes, apart)
    unlike = _other_conditions(checker, point) if baseline and baseline["status"] == Status.OK else ""
    row["reason"] = (
        "; ".join(filter(None, [state.records[0].reason, str(row["reason"] or ""), unlike])) or None
    )
    # A pipeline's stages end one after another by design.
    if not row.get("shared") and point.labels.get("pipefusion") in (None, 1):
        row["straggler_rank"] = straggler([record.latencies_s for record in state.records])
    for name, value in state.records[0].columns.items():
        if is_reserved(name):
            row[f"program_{name}"] = value
        elif name not in row or name in COLUMNS:
            row[name] = value
    baseline = row if point.baseline == point.id and not apart else baseline
    if baseline and comparable(row, baseline) and not unlike:
        speedup = float(baseline["latency_s"] or 0) / float(row["latency_s"] or "nan")
        row |= {"speedup": speedup, "efficiency": speedup / point.n_gpus}
    return row | _quality(checker, point, row, baseline)


def number(row: Row, column: str) -> float:
    """A figure for arithmetic: NaN where it does not apply."""
    cell = row.get(column)
    return float(cell) if isinstance(cell, int | float) else math.nan


def is_forecast(row: Row) -> bool:
    return "forecast_speedup" in row


def has_lossy_layout(row: Row) -> bool:
    """Return whether the row's layout itself gives up quality, as patch parallelism and PipeFusion do."""
    return LOSSY_LAYOUT in str(row.get("lossy_methods")).split()


def stored_cells(row: Row) -> Row:
    """Return a row as a table holds it. There, a forecast leaves the measured columns empty."""
    return row | _NOT_MEASURED if is_forecast(row) else row


def ranks(row: Row) -> int:
    return int(number(row, "n_gpus"))


def _other_code(state: State, edited: Sequence[str]) -> str:
    """Why a finished row cannot be set against its baseline, if its code is the cause."""
    if state.status != Status.OK:
        return ""
    if mixed := code.mixed(state.code):
        return f"not compared: {', '.join(mixed)} changed while this point ran"
    return f"not compared: its baseline ran another version of {', '.join(edited)}" if edited else ""


def _other_conditions(checker: check.Checker, point: Point) -> str:
    """Return why a point's time cannot be set against its baseline's, if they were timed differently."""
    states = checker.states[point.id], checker.states[point.baseline or point.id]
    found = conditions.differing(*(conditions.unscoped(conditions.of(point, state)) for state in states))
    changes = [f"{name} ({theirs} there, {ours} here)" for name, (ours, theirs) in found.items()]
    return f"no speedup: its baseline differs in {' and '.join(changes)}" if changes else ""


def _forecast(state: State, baseline: Row | None) -> Row:
    """Return a forecast's cells. It has a latency, an interval and a peak, as a measured row does.

    A point that ran out of memory may still say that it does not fit.
    """
    row: Row = (
        dict(state.records[0].columns) if state.records and state.status in (Status.OK, Status.OOM) else {}
    )
    alone = number(row if baseline is None else baseline, "forecast_latency_s")
    speedup = alone / number(row, "forecast_latency_s")
    usable = math.isfinite(speedup) and not why_untimed(row)
    row["strangers"] = state.records[0].strangers if row else None
    row |= {"shared": None, "forecast_speedup": speedup if usable else None}
    row |= {measured: row.get(name) for measured, name in _FORECASTS.items()}
    if row["latency_low_s"] is None:  # it was forecast without a range
        row["latency_low_s"] = row["latency_high_s"] = row["latency_s"]
    return row


def _measurements(records: list[RankRecord]) -> Row:
    repeats = slowest([record.latencies_s for record in records])
    low, high = median_interval(repeats)
    row: Row = {"latency_s": statistics.median(repeats), "latency_low_s": low, "latency_high_s": high}
    row["repeats"] = len(repeats)
    if len(repeats) > 1:
        row["noisy"] = high - low > NOISE * statistics.median(repeats)
    row["transport"] = "+".join(sorted({name for record in records for name in record.transports})) or None
    row["bus_ids"] = " ".join(record.bus_id for record in records).strip() or None
    threads = records[0].conditions.get(conditions.THREADS, "")
    row["rank_threads"] = int(threads) if threads.isdecimal() else None
    for name in ("neighbours", "strangers"):
        row[name] = max((seen for r in records if (seen := getattr(r, name)) is not None), default=None)
    for name in (
        "peak_memory_bytes",
        "device_memory_bytes",
        "sent_bytes",
        "weight_bytes",
        "setup_s",
        "warmup_s",
    ):
        row[name] = max((value for r in records if (value := getattr(r, name)) is not None), default=None)
    return row


def _proof(
    checker: check.Checker, point: Point, baseline: Row | None, substitutes: Sequence[str], apart: str
) -> Row:
    folder, records = checker.folder, checker.states[point.id].records
    row: Row = {"checked": False}
    if (output := folder.output(point.id)).exists():
        row["output"] = "/".join(output.parts[len(folder.path.parts) :])
    if fault := check.output_fault(point, records):
        return row | {"status": Status.WRONG, "reason": fault}
    saved = records[0].tolerances  # by a program, which need not save anything
    if not (point.tolerances or saved):
        return row | {"reason": apart or "unchecked: this workload saves no output to compare"}

    usable = point.baseline == point.id or (baseline is not None and baseline["status"] == Status.OK)
    against = point.baseline if usable else next((one for one in substitutes if one != point.id), None)
    if saved and against and not checker.states[against].records[0].tolerances:
        return row | {"reason": apart or f"unchecked: {against} saved no output to compare"}
    try:
        # With nothing else to use, comparing the output with itself still shows that it is there.
        result = checker.compare(point, against or point.id)
    except FolderError as error:
        if against and "output" in row and not folder.output(against).exists():
            return row | {"reason": f"unchecked: the output of {against} has been deleted"}
        return row | {"status": Status.FAILED, "reason": str(error)}
    if apart:
        return row | {"reason": apart}
    if baseline and baseline["status"] in NEEDS_MORE_RANKS and not against:
        return row  # the baseline's own row says why, once
    if not against:
        why = f"its baseline is {baseline['status']}" if baseline else "the sweep has no one-rank point"
        return row | {"reason": f"unchecked: {why}"}
    if result.wrong and point.id in substitutes[:1]:  # the other is judged by this one
        return row | {"reason": f"unchecked: {result.wrong}"}
    row |= {"checked": result.checked, "checked_against": against, **result.errors}
    return row | {"status": Status.WRONG, "reason": result.wrong} if result.wrong else row


def _quality(checker: check.Checker, point: Point, row: Row, baseline: Row | None) -> Row:
    quality: Row = {}
    if (
        baseline
        and baseline["status"] == Status.OK
        and (found := checker.pictures(point.id, str(baseline["point"])))
    ):
        quality["baseline_psnr_db"] = found["reference_psnr_db"]
    if has_random_weights(point.weights) and (row.get("image") or not point.exact):
        quality["quality_note"] = RANDOM_WEIGHTS
    return quality


def why_untimed(row: Row) -> str:
    """In a word, why a row's time says nothing of its method. Empty if it does."""
    return "shared" if row.get("shared") else "emulated" if row.get("fp8_emulated") is True else ""


def comparable(row: Row, baseline: Row) -> bool:
    """Whether the ratio of two rows' latencies is a speedup."""
    sound = all(one["status"] == Status.OK and not why_untimed(one) for one in (row, baseline))
    return sound and row.get("device") == baseline.get("device")
