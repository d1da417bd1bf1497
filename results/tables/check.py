"""The proof in a row: a point's saved output against one rank's."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from results.store.folder import FolderError, SweepFolder
from results.store.memo import Memo
from results.store.records import Point, RankRecord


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


def _errors(folder: SweepFolder, point: str, baseline: str, names: list[str]) -> dict[str, float]:
    ours = read_output(folder, point)
    theirs = ours if baseline == point else read_output(folder, baseline)
    if missing := [name for name in names if name not in ours or name not in theirs]:
        raise FolderError(f"the saved output has no tensor {missing[0]!r}")
    return {name: relative_error(ours[name], theirs[name]) for name in names}


def read_output(folder: SweepFolder, point: str) -> dict[str, np.ndarray]:
    try:
        return load_file(folder.output(point))
    except (OSError, SafetensorError, TypeError):  # the last for a dtype that NumPy lacks
        raise FolderError(f"the saved output of {point} is missing or damaged") from None
