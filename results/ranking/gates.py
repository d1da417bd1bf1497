"""This module judges the gates of `compare --gate`. A point that lacks a gate's figure does not pass."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial

from results.errors import ShardsweepError
from results.ranking.compare import Comparison, Pair
from results.store.files import FolderError
from results.store.records import Point, Status
from results.store.state import NO_RESULT
from results.tables import check
from results.tables.merge import Merge
from results.tables.rows import number
from results.tables.stats import widened

_COLUMN = re.compile(r"(?P<column>.+):(?P<percent>[+-](\d+\.?\d*|\.\d+))%")


class BadGate(ShardsweepError):
    """This error means that a gate is misspelt, or that it applies to no point."""


class _NotApplicable(Exception):
    """Neither the old nor the new row has the figure or the output that the gate tests."""


@dataclass(frozen=True)
class GateResult:
    """This is the result of a gate. Points have their ids in the new sweep, but in the old for `missing`."""

    gate: str
    passed: list[str]
    failures: dict[str, str]  # the reason, by point
    unjudged: list[str]


def judge(gate: str, comparison: Comparison) -> GateResult:
    """Judge the new sweep by a gate: `output`, `missing`, or a column's allowed change such as `fid:+5%`."""
    if gate == "missing":
        return _missing(comparison)
    if gate == "output":
        return _judge_pairs(gate, comparison, partial(_output_fault, comparison.b), "saves an output")
    found = _COLUMN.fullmatch(gate)
    if not found:
        raise BadGate(
            f"--gate {gate} is not output, missing, or a column with the most that it may rise or fall, "
            "as peak_memory_bytes:+10% or tokens_per_s:-5%"
        )
    column = found["column"]
    known: set[str] = set()
    for pair in comparison.pairs:
        known.update(pair.a, pair.b)
    needs = f"has {column}"
    similar = get_close_matches(column, known, 1)
    if similar and column not in known:
        needs += f"; did you mean {similar[0]}?"
    return _judge_pairs(gate, comparison, partial(_column_fault, column, found["percent"]), needs)


def _missing(comparison: Comparison) -> GateResult:
    result = GateResult("missing", [], {}, [])
    for point in comparison.a.points.values():
        if point.skipped:
            continue
        partner = comparison.partners.get(point.id)
        status = comparison.b.rows[partner]["status"] if partner else None
        if status is None:
            result.failures[point.id] = "the new sweep has no such point"
        elif status in (*NO_RESULT, Status.SKIPPED):
            result.failures[point.id] = f"it is {status} in the new sweep"
        else:
            result.passed.append(point.id)
    return result


def _judge_pairs(gate: str, comparison: Comparison, fault: Callable[[Pair], str], needs: str) -> GateResult:
    """Judge each pair by `fault`, which returns why the pair fails, or an empty string if it passes."""
    result = GateResult(gate, [], {}, [])
    for pair in comparison.pairs:
        point = str(pair.b["point"])
        if pair.a["status"] == Status.SKIPPED:
            continue
        if pair.a["status"] != Status.OK:
            result.unjudged.append(point)
            continue
        if pair.b["status"] != Status.OK:
            result.failures[point] = f"it cannot be judged, as its new status is {pair.b['status']}"
            continue
        try:
            reason = fault(pair)
        except _NotApplicable:
            result.unjudged.append(point)
            continue
        if reason:
            result.failures[point] = reason
        else:
            result.passed.append(point)
    if not (result.passed or result.failures):
        raise BadGate(f"--gate {gate} cannot be judged: no point that is ok in both sweeps {needs}")
    return result


def _column_fault(column: str, percent: str, pair: Pair) -> str:
    if all(row.get(column) is None for row in (*pair.earlier, pair.b)):
        raise _NotApplicable
    old = pair.median(column)
    new = number(pair.b, column)
    if math.isnan(old) or math.isnan(new):
        side = "old" if math.isnan(old) else "new"
        return f"it cannot be judged, as the {side} sweep has no number for it"
    worsening = old - new if percent.startswith("-") else new - old
    allowed = abs(old * float(percent) / 100) if math.isfinite(old) else 0
    if old == new or worsening <= allowed or math.isclose(worsening, allowed):
        return ""
    reason = f"it {'rose' if new > old else 'fell'} from {_figure(old)} to {_figure(new)}"
    if old and math.isfinite(old):
        reason += f" ({(new - old) / abs(old):+.1%})"
    return reason


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1e6 else f"{value:.6g}"


def _output_fault(new: Merge, pair: Pair) -> str:
    """Return how the new tensors differ from the latest old ones, or an empty string if they agree."""
    if not (pair.a.get("output") or pair.b.get("output")):
        raise _NotApplicable
    old = pair.source.merge
    point = old.points[str(pair.a["point"])]
    try:
        old_tensors = check.read_output(old.files, point.id)
        new_tensors = check.read_output(new.files, str(pair.b["point"]))
    except FolderError as error:
        return f"it cannot be judged: {error}"
    if not old_tensors:
        raise _NotApplicable
    tolerances = _tolerances(old, point)
    widest = max(tolerances.values(), default=0)
    for name, tensor in old_tensors.items():
        if name not in new_tensors:
            return f"the new output has no tensor {name!r}"
        distance = check.distance(new_tensors[name], tensor)
        fault = distance.fault(name, "the old sweep", tolerances.get(name, widest))
        if fault:
            return fault
    return ""


def _tolerances(merge: Merge, point: Point) -> dict[str, float]:
    """Return the tolerance of each tensor. A lossy layout has none for some, and takes its baseline's."""
    rounding = merge.states[point.id].records[0].rounding
    found: dict[str, float] = {}
    for source in (point.baseline or point.id, point.id):
        saved = [record.tolerances for record in merge.states[source].records[:1]]
        for tolerances in (merge.points[source].tolerances, *saved):
            allowed = widened(tolerances, rounding)
            found |= {name: tolerance for name, tolerance in allowed.items() if tolerance is not None}
    return found
