"""This module keeps a point's result in the table while the point is run again.

The result is moved to earlier/, and is read from there until the new run replaces it. Each step is a single
rename, so an interruption needs no repair.
"""

from dataclasses import replace
from pathlib import Path

from results.store.folder import SweepFolder
from results.store.records import Point, RankRecord, Status
from results.store.state import NO_RESULT, read_state


class Earlier(SweepFolder):
    """An Earlier is a view of a sweep folder in which the given points are read from earlier/."""

    def __init__(self, folder: SweepFolder, points: set[str]) -> None:
        super().__init__(folder.path)
        self.plan = folder.plan
        self.secrets = folder.secrets
        self._points = points

    def home(self, point: str) -> str:
        return f"earlier/{point}" if point in self._points else super().home(point)

    def record(self, point: str, rank: int) -> RankRecord | None:
        record = super().record(point, rank)
        return record and moved(record, super().home(point), self.home(point))


def moved(record: RankRecord, old: str, new: str) -> RankRecord:
    """Return the record with each column that names a file in the directory `old` pointing into `new`."""
    paths = {
        name: new + cell.removeprefix(old)
        for name, cell in record.columns.items()
        if isinstance(cell, str) and cell.startswith(f"{old}/")
    }
    return replace(record, columns=record.columns | paths)


def waiting(folder: SweepFolder) -> set[str]:
    """Return the points whose earlier result has not been replaced by a new run yet."""
    kept = {directory.name for directory in folder.earlier.glob("*")}
    return {point.id for point in folder.plan.points if point.id in kept and not _replaced(folder, point)}


def make_pending(folder: SweepFolder, point: Point, keep: bool) -> Path | None:
    """Move a point's last run out of the way, and return its new path.

    With `keep`, the table shows that run's result until a new run replaces it.
    """
    tidy(folder, point)
    earlier = folder.earlier / point.id
    if not keep or earlier.exists() or read_state(folder, point).status in NO_RESULT:
        return folder.set_aside(point.id)
    folder.earlier.mkdir(exist_ok=True)
    return folder.point_dir(point.id).rename(earlier)


def tidy(folder: SweepFolder, point: Point) -> None:
    """Move a point's earlier result to attempts/, if it has been replaced."""
    earlier = folder.earlier / point.id
    if earlier.exists() and _replaced(folder, point):
        earlier.rename(folder.next_attempt(point.id))


def _replaced(folder: SweepFolder, point: Point) -> bool:
    """Return whether the new run's result replaces the earlier one. A failure never replaces a success."""
    new = read_state(folder, point).status
    old = read_state(Earlier(folder, {point.id}), point).status
    return new == Status.OK or (new not in NO_RESULT and old != Status.OK)
