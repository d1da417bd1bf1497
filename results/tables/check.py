"""The proof in a row: a point's saved output against one rank's."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize

from results.store.folder import FolderError, SweepFolder
from results.store.memo import Memo
from results.store.records import Point, RankRecord

_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True)
class Check:
    errors: dict[str, float] = field(default_factory=dict)  # by column
    wrong: str | None = None
    checked: bool = False  # it is the reference, or a tolerance was applied


def relative_error(out: np.ndarray, reference: np.ndarray) -> float:
    if out.shape != reference.shape:
        return math.inf
    wide = reference.astype(np.float64)
    distance, size = math.sqrt(np.square(out - wide).sum()), math.sqrt(np.square(wide).sum())
    return distance / size if size else (math.inf if distance else 0.0)


def own_fault(point: Point, records: list[RankRecord]) -> str | None:
    """What is wrong with the output that takes no reference to see."""
    allowed = max((t for t in point.tolerances.values() if t is not None), default=math.inf)
    for record in records:
        if not record.finite:
            return f"rank {record.rank}: the output is not finite"
    for record in records:
        if record.disagreement > allowed:
            return f"rank {record.rank}: the output differs from rank 0's by {record.disagreement:.1e}"
    return None


def compare(folder: SweepFolder, point: Point, baseline: str, memo: Memo | None = None) -> Check:
    """Raises `FolderError` if the output of either cannot be read."""
    if not point.tolerances:
        return Check()
    names, files = list(point.tolerances), map(folder.output, (point.id, baseline))
    compute = partial(_errors, folder, point.id, baseline, names)
    found = memo.get(f"{point.id} {baseline} {names}", files, compute) if memo else compute()
    errors, wrong, whose = {}, None, "one rank" if baseline == point.baseline else baseline
    for number, (name, tolerance) in enumerate(point.tolerances.items()):
        error = found[name]
        errors[f"{name}_rel_error" if number else "rel_error"] = error
        if tolerance is not None and not error <= tolerance:
            wrong = wrong or f"{name} differs from {whose}'s by {error:.1e}; the tolerance is {tolerance:g}"
    return Check(errors, wrong, any(tolerance is not None for tolerance in point.tolerances.values()))


def compare_saved(
    folder: SweepFolder, point: Point, baseline: str, tolerances: dict[str, float | None], memo: Memo | None
) -> Check:
    """As `compare`, for a file that a program saved. It may hold any tensors, so the worst is reported."""
    ours, theirs = set(tolerances), set(record.tolerances if (record := folder.record(baseline, 0)) else ())
    if ours != theirs:
        return Check(wrong=f"only one of its output and {baseline}'s has the tensor {min(ours ^ theirs)!r}")
    result = compare(folder, replace(point, tolerances=tolerances), baseline, memo)
    return replace(result, errors={"rel_error": max(result.errors.values())})


def _errors(folder: SweepFolder, point: str, baseline: str, names: list[str]) -> dict[str, float]:
    ours = read_output(folder, point)
    theirs = ours if baseline == point else read_output(folder, baseline)
    if missing := [name for name in names if name not in ours or name not in theirs]:
        raise FolderError(f"the saved output has no tensor {missing[0]!r}")
    return {name: relative_error(ours[name], theirs[name]) for name in names}


def read_output(folder: SweepFolder, point: str) -> dict[str, np.ndarray]:
    try:
        return {name: _array(**stored) for name, stored in deserialize(folder.output(point).read_bytes())}
    except (OSError, SafetensorError, KeyError):  # the last for a dtype that NumPy lacks
        raise FolderError(f"the saved output of {point} is missing or damaged") from None


def _array(dtype: str, shape: list[int], data: Any) -> np.ndarray:
    """A stored tensor. NumPy has no bfloat16, which is the upper half of a float32."""
    array = np.frombuffer(data, _DTYPES[dtype])
    return ((array.astype("<u4") << 16).view("<f4") if dtype == "BF16" else array).reshape(shape)
