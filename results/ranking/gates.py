"""What `compare --gate` holds B to, besides its latency. Nothing passes for want of a figure."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial

from results.errors import ShardsweepError
from results.ranking.compare import Comparison, Pair
from results.store.files import FolderError
from results.store.records import Status
from results.store.state import NO_RESULT
from results.tables import check
from results.tables.rows import number
from results.tables.stats import widened

_COLUMN = re.compile(r"(?P<column>.+):(?P<percent>[+-](\d+\.?\d*|\.\d+))%")


class BadGate(ShardsweepError):
    """A gate that is misspelt, or that no point can be judged by."""


class _NotApplicable(Exception):
    """Neither row of a pair has what the gate looks at."""


@dataclass(frozen=True)
class Outcome:
    gate: str
    passed: int
    failures: dict[str, str]  # why, by A's point
    unjudged: list[str]


def judge(gate: str, comparison: Comparison) -> Outcome:
    """Hold B to a gate: `output`, `missing`, or a column and its allowed change, as `fid:+5%`."""
    if gate == "missing":
        return _missing(comparison)
    if gate == "output":
        return _by_pair(gate, comparison, partial(_output, comparison), "saves an output")
    if not (found := _COLUMN.fullmatch(gate)):
        raise BadGate(
            f"--gate {gate} is not output, missing, or a column with the most that it may rise or fall, "
            "as peak_memory_bytes:+10% or tokens_per_s:-5%"
        )
    column = found["column"]
    known = {name for pair in comparison.pairs for name in pair.a | pair.b}
    hint = "".join(
        f"; did you mean {name}?" for name in get_close_matches(column, known, 1) if name != column
    )
    return _by_pair(gate, comparison, partial(_column, column, found["percent"]), f"has {column}{hint}")


def _missing(comparison: Comparison) -> Outcome:
    absent = (*NO_RESULT, Status.SKIPPED)
    partners = {pair.a["point"]: pair.b["status"] for pair in comparison.pairs}
    wanted = [point.id for point in comparison.a.points.values() if not point.skipped]
    failures = {
        point: f"it is {partners[point]} in B" if point in partners else "B has no such point"
        for point in wanted
        if point not in partners or partners[point] in absent
    }
    return Outcome("missing", len(wanted) - len(failures), failures, [])


def _by_pair(gate: str, comparison: Comparison, fault: Callable[[Pair], str], needs: str) -> Outcome:
    passed, failures, unjudged = 0, {}, []
    for pair in (pair for pair in comparison.pairs if pair.a["status"] != Status.SKIPPED):
        point, status = str(pair.a["point"]), pair.b["status"]
        try:
            if pair.a["status"] != Status.OK:
                raise _NotApplicable
            if why := fault(pair) if status == Status.OK else f"cannot be judged: it is {status} in B":
                failures[point] = why
            else:
                passed += 1
        except _NotApplicable:
            unjudged.append(point)
    if not (passed or failures):
        raise BadGate(f"--gate {gate} cannot be judged: no point that is ok in both sweeps {needs}")
    return Outcome(gate, passed, failures, unjudged)


def _column(column: str, percent: str, pair: Pair) -> str:
    if pair.a.get(column) is None and pair.b.get(column) is None:
        raise _NotApplicable
    a, b = number(pair.a, column), number(pair.b, column)
    if math.isnan(a) or math.isnan(b):
        return f"cannot be judged: {'A' if math.isnan(a) else 'B'} has no number for it"
    change = a - b if percent.startswith("-") else b - a
    allowed = abs(a * float(percent) / 100) if math.isfinite(a) else 0
    if a == b or change <= allowed or math.isclose(change, allowed):
        return ""
    return f"{a:.6g} → {b:.6g}" + (f" ({(b - a) / abs(a):+.1%})" if a and math.isfinite(a) else "")


def _output(comparison: Comparison, pair: Pair) -> str:
    """Why B's saved tensors are not A's. One that has no tolerance of its own gets the point's widest."""
    point = comparison.a.points[str(pair.a["point"])]
    if not (pair.a.get("output") or pair.b.get("output")):
        raise _NotApplicable
    try:
        a = check.read_output(comparison.a.files, point.id)
        b = check.read_output(comparison.b.files, str(pair.b["point"]))
    except FolderError as error:
        return f"cannot be judged: {error}"
    if not a:
        raise _NotApplicable
    record = comparison.a.states[point.id].records[0]
    limits: dict[str, float] = {}
    for source in (point.baseline or point.id, point.id):  # a stale layout leaves some to its baseline
        saved = [one.tolerances for one in comparison.a.states[source].records[:1]]
        for tolerances in (comparison.a.points[source].tolerances, *saved):
            allowed = widened(tolerances, record.rounding)
            limits |= {name: tolerance for name, tolerance in allowed.items() if tolerance is not None}
    for name, tensor in a.items():
        if name not in b:
            return f"B's output has no tensor {name!r}"
        tolerance = limits.get(name, max(limits.values(), default=0))
        if fault := check.distance(b[name], tensor).fault(name, "A", tolerance):
            return fault
    return ""
