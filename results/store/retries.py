"""Keeps a point's result in force while it is run again.

The result waits in earlier/, and is read until the new run has replaced it. Each step is one rename, after
which the folder reads as before, so an interruption needs no repair.
"""

from dataclasses import replace
from pathlib import Path

from results.store.folder import SweepFolder
from results.store.records import Point, RankRecord, Status
from results.store.state import NO_RESULT, read_state


class Earlier(SweepFolder):
    """A folder in which some points are read from earlier/."""

    def __init__(self, folder: SweepFolder, points: set[str]) -> None:
        super().__init__(folder.path)
        self.plan, self.secrets, self._points = folder.plan, folder.secrets, points

    def home(self, point: str) -> str:
        return f"earlier/{point}" if point in self._points else super().home(point)

    def record(self, point: str, rank: int) -> RankRecord | None:
        record = super().record(point, rank)
        return record and moved(record, super().home(point), self.home(point))


def moved(record: RankRecord, old: str, new: str) -> RankRecord:
    """The record, with the columns that name a file in the directory `old` naming it in `new`."""
    paths = {
        name: new + cell.removeprefix(old)
        for name, cell in record.columns.items()
        if isinstance(cell, str) and cell.startswith(f"{old}/")
    }
    return replace(record, columns=record.columns | paths)


def waiting(folder: SweepFolder) -> set[str]:
    """The points whose earlier result has not been replaced."""
    kept = {directory.name for directory in folder.earlier.glob("*")}
    return {point.id for point in folder.plan.points if point.id in kept and not _replaced(folder, point)}


def make_pending(folder: SweepFolder, point: Point, keep: bool) -> Path | None:
    """Move a point's last run away, and return where to. With `keep`, its result stays in force."""
    tidy(folder, point)
    earlier = folder.earlier / point.id
    if not keep or earlier.exists() or read_state(folder, point).status in NO_RESULT:
        return folder.set_aside(point.id)
    folder.earlier.mkdir(exist_ok=True)
    return folder.point_dir(point.id).rename(earlier)


def tidy(folder: SweepFolder, point: Point) -> None:
    """Move a point's earlier result to attempts/, if it has been replaced."""
    if (earlier := folder.earlier / point.id).exists() and _replaced(folder, point):
        earlier.rename(folder.next_attempt(point.id))


def _replaced(folder: SweepFolder, point: Point) -> bool:
    """Whether the new run's result counts. Only a measurement replaces a measurement."""
    new = read_state(folder, point).status
    old = read_state(Earlier(folder, {point.id}), point).status
    return new == Status.OK or (new not in NO_RESULT and old != Status.OK)
