"""The proof in a row: a point's saved output against one rank's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, deserialize

from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.memo import Memo
from results.store.records import Cell, Point, RankRecord
from results.store.state import State
from results.tables import pictures
from results.tables.stats import widened
from results.units import counted

_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True)
class Check:
    errors: dict[str, float] = field(default_factory=dict)  # by column
    wrong: str | None = None
    checked: bool = False  # it is the reference, or a tolerance was applied


class Distance(NamedTuple):
    """How far one tensor is from another."""

    error: float  # relative
    unequal: int = 0  # how many of their elements differ, if they are integers or booleans

    def fault(self, name: str, whose: str, tolerance: float) -> str | None:
        """Return why the tensor is wrong, if it is. Rounding excuses no difference between integers."""
        if self.unequal:
            return (
                f"{name} differs from {whose}'s in {counted(self.unequal, 'element')}; integers must be equal"
            )
        if not self.error <= tolerance:
            return f"{name} differs from {whose}'s by {self.error:.1e}; the tolerance is {tolerance:.2g}"
        return None


def distance(out: np.ndarray, reference: np.ndarray) -> Distance:
    if out.shape != reference.shape:
        return Distance(math.inf)
    wide = reference.astype(np.float64)
    apart, size = math.sqrt(np.square(out - wide).sum()), math.sqrt(np.square(wide).sum())
    error = apart / size if size else (math.inf if apart else 0.0)
    whole = "f" not in (out.dtype.kind, reference.dtype.kind)
    return Distance(error, int(np.count_nonzero(out != reference)) if whole else 0)


def output_fault(point: Point, records: list[RankRecord]) -> str | None:
    """What is wrong with the output that takes no reference to see."""
    allowed = max((t for t in point.tolerances.values() if t is not None), default=math.inf)
    for record in records:
        if not record.finite:
            return f"rank {record.rank}: the output is not finite"
    for record in records:
        if record.disagreement > allowed:
            return f"rank {record.rank}: the output differs from rank 0's by {record.disagreement:.1e}"
    return None


class Checker:
    """Compares the outputs and the pictures of a folder's finished points."""

    def __init__(self, folder: SweepFolder, states: Mapping[str, State], memo: Memo) -> None:
        self.folder, self.states, self._memo = folder, states, memo

    def compare(self, point: Point, other: str) -> Check:
        """Check a point's output against another's. Raises `FolderError` if either cannot be read."""
        saved, theirs = self.states[point.id].records[0].tolerances, self.states[other].records[0]
        if saved and (odd := saved.keys() ^ theirs.tolerances.keys()):
            return Check(wrong=f"only one of its output and {other}'s has the tensor {min(odd)!r}")
        # The other point's rounding counts, so that a broken layout cannot widen its own tolerance.
        if not (tolerances := widened(saved or point.tolerances, theirs.rounding)):
            return Check()
        names, files = list(tolerances), map(self.folder.output, (point.id, other))
        compute = partial(_distances, self.folder, point.id, other, names)
        found = self._memo.get(f"{self._pair(point.id, other)} {names}", files, compute)
        errors, wrong, whose = {}, None, "one rank" if other == point.baseline else other
        for number, (name, tolerance) in enumerate(tolerances.items()):
            apart = Distance(*found[name])
            errors[f"{name}_rel_error" if number else "rel_error"] = apart.error
            if tolerance is not None:
                wrong = wrong or apart.fault(name, whose, tolerance)
        if saved:  # a program's file may hold any tensors, so only the worst gets a column
            errors = {"rel_error": max(errors.values())}
        return Check(errors, wrong, any(tolerance is not None for tolerance in tolerances.values()))

    def pictures(self, point: str, other: str) -> dict[str, Cell]:
        """Return the quality columns of all a point's pictures against another's, if both have pictures."""
        image, theirs = (self.states[name].records[0].columns.get("image") for name in (point, other))
        if not (isinstance(image, str) and isinstance(theirs, str)):
            return {}
        files = [
            f"{self.folder.path}/{path}" for one in (image, theirs) for path in (one, pictures.home(one))
        ]
        compute = partial(pictures.measure, self.folder, image, theirs)
        cells = self._memo.get(f"{self._pair(point, other)} pictures", files, compute)
        # The point's directory may have been renamed since.
        worst = str(cells.get("worst_picture", ""))
        return cells and cells | {
            "worst_picture": pictures.home(image) + worst.removeprefix(pictures.home(worst))
        }

    def _pair(self, *points: str) -> str:
        """Name these runs by their layouts and their times, which stay the same when folders are merged."""
        records = [self.states[point].records[0] for point in points]
        layouts = [point.partition("-")[2] or point for point in points]
        return f"{layouts} {[(record.started, record.ended) for record in records]}"


def _distances(folder: SweepFolder, point: str, other: str, names: list[str]) -> dict[str, Distance]:
    ours = read_output(folder, point)
    theirs = ours if other == point else read_output(folder, other)
    if missing := [name for name in names if name not in ours or name not in theirs]:
        raise FolderError(f"the saved output has no tensor {missing[0]!r}")
    return {name: distance(ours[name], theirs[name]) for name in names}


def read_output(folder: SweepFolder, point: str) -> dict[str, np.ndarray]:
    try:
        return {name: _array(**stored) for name, stored in deserialize(folder.output(point).read_bytes())}
    except (OSError, SafetensorError, KeyError):  # the last for a dtype that NumPy lacks
        raise FolderError(f"the saved output of {point} is missing or damaged") from None


def _array(dtype: str, shape: list[int], data: Any) -> np.ndarray:
    """A stored tensor. NumPy has no bfloat16, which is the upper half of a float32."""
    array = np.frombuffer(data, _DTYPES[dtype])
    return ((array.astype("<u4") << 16).view("<f4") if dtype == "BF16" else array).reshape(shape)
