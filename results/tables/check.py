"""This module checks a point's saved output against another point's, usually that of one rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, deserialize

from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.memo import Memo
from results.store.records import Cell, Point, RankRecord
from results.store.state import State
from results.tables import pictures, scores
from results.tables.stats import widened
from results.units import counted

# NumPy's code for each safetensors dtype, such as "<f4" for "F32".
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True)
class Check:
    """A Check is the outcome of comparing two saved outputs."""

    errors: dict[str, float] = field(default_factory=dict)  # relative errors, by column
    wrong: str | None = None  # why the output is wrong, if it is
    checked: bool = False  # whether any tolerance was applied


class Distance(NamedTuple):
    """A Distance says how far one tensor is from another."""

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
    """Return the distance of a tensor from a reference. It is infinite if their shapes differ."""
    if out.shape != reference.shape:
        return Distance(math.inf)
    wide = reference.astype(np.float64)
    difference = math.sqrt(np.square(out - wide).sum())
    norm = math.sqrt(np.square(wide).sum())
    error = 0.0
    if difference:
        error = difference / norm if norm else math.inf
    if "f" in (out.dtype.kind, reference.dtype.kind):
        return Distance(error)
    return Distance(error, int(np.count_nonzero(out != reference)))


def output_fault(point: Point, records: list[RankRecord]) -> str | None:
    """Return why a point's output is wrong if it is not finite or its ranks disagree, or else None."""
    allowed = max((t for t in point.tolerances.values() if t is not None), default=math.inf)
    for record in records:
        if not record.finite:
            return f"rank {record.rank}: the output is not finite"
    for record in records:
        if record.disagreement > allowed:
            return f"rank {record.rank}: the output differs from rank 0's by {record.disagreement:.1e}"
    return None


class Checker:
    """A Checker compares the outputs and pictures of a folder's finished points, and caches the figures."""

    def __init__(self, folder: SweepFolder, states: Mapping[str, State], memo: Memo) -> None:
        self.folder = folder
        self.states = states
        self.output_file = cache(folder.output)  # building a path takes as long as reading a record
        self._memo = memo

    def compare(self, point: Point, other: str) -> Check:
        """Check a point's output against another's. Raise `FolderError` if either cannot be read."""
        saved_by_program = self.states[point.id].records[0].tolerances
        other_record = self.states[other].records[0]
        unpaired = saved_by_program.keys() ^ other_record.tolerances.keys()
        if saved_by_program and unpaired:
            return Check(wrong=f"only one of its output and {other}'s has the tensor {min(unpaired)!r}")
        # The other point's rounding counts, so that a broken layout cannot widen its tolerance.
        tolerances = widened(saved_by_program or point.tolerances, other_record.rounding)
        if not tolerances:
            return Check()

        names = list(tolerances)
        files = [self.output_file(point.id), self.output_file(other)]
        compute = partial(_distances, self.folder, point.id, other, names)
        distances = self._memo.get(f"{self._pair(point.id, other)} {names}", files, compute)
        whose = "one rank" if other == point.baseline else other
        errors = {}
        wrong = None
        for name, tolerance in tolerances.items():
            found = Distance(*distances[name])
            errors["rel_error" if name == names[0] else f"{name}_rel_error"] = found.error
            if tolerance is not None:
                wrong = wrong or found.fault(name, whose, tolerance)
        if saved_by_program:  # a program's file may hold any tensors, so only the worst gets a column
            errors = {"rel_error": max(errors.values())}
        return Check(errors, wrong, any(tolerance is not None for tolerance in tolerances.values()))

    def pictures(self, point: str, other: str) -> dict[str, Cell]:
        """Return the quality columns of all a point's pictures against another's, if both have pictures."""
        image = self.states[point].records[0].columns.get("image")
        other_image = self.states[other].records[0].columns.get("image")
        if not (isinstance(image, str) and isinstance(other_image, str)):
            return {}
        watched = [image, pictures.home(image), other_image, pictures.home(other_image)]
        files = [f"{self.folder.path}/{path}" for path in watched]

        def compute() -> dict[str, Cell]:
            measured = pictures.measure(self.folder, image, other_image)
            return measured and measured | scores.cells(self.folder, image, other_image)

        cells = self._memo.get(f"{self._pair(point, other)} pictures", files, compute)
        if not cells:
            return {}
        # The point's directory may have been renamed since the figures were cached.
        worst = str(cells.get("worst_picture", ""))
        return cells | {"worst_picture": pictures.home(image) + worst.removeprefix(pictures.home(worst))}

    def _pair(self, *points: str) -> str:
        """Return a cache key for these runs, from their layouts and times, which survive a `merge`."""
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
    """Return the tensors that a point saved. Raise `FolderError` if they cannot be read."""
    try:
        return {name: _array(**stored) for name, stored in deserialize(folder.output(point).read_bytes())}
    except (OSError, SafetensorError, KeyError):  # KeyError is for a dtype that NumPy lacks
        raise FolderError(f"the saved output of {point} is missing or damaged") from None


def _array(dtype: str, shape: list[int], data: Any) -> np.ndarray:
    """Return a stored tensor as an array."""
    array = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":  # NumPy has no bfloat16, which is the upper half of a float32
        array = (array.astype("<u4") << 16).view("<f4")
    return array.reshape(shape)
