"""This module finds the logs of a point, and the log that explains why a point went wrong."""

import re
from contextlib import suppress
from pathlib import Path

from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import Point, Status, one_line
from results.store.state import WENT_WRONG, State, first_fault

_BLAMED_RANK = re.compile(r"ranks? (\d+)")  # at the start of a reason
_NAMED_JOB_LOG = re.compile(r"; see ((?:sources/\d+/)*jobs/[\w-]+/\w+\.log)$")
_TAIL_BYTES = 2**13


def point_logs(folder: SweepFolder, point: Point, state: State) -> list[Path]:
    """Return the logs of a point's ranks and of its job. The log that explains a failure comes first."""
    logs = [*_blamed_logs(folder, point, state), *_rank_logs(folder, point), *_job_logs(folder, point)]
    return [log for log in dict.fromkeys(logs) if log.is_file()]


def failure_log(folder: SweepFolder, point: Point, state: State) -> Path | None:
    """Return the log that explains why a point went wrong, or None if it did not or left no log."""
    if state.status not in WENT_WRONG:
        return None
    for log in [*_blamed_logs(folder, point, state), *_rank_logs(folder, point)]:
        if log.is_file():
            return log
    return next(iter(point_logs(folder, point, state)), None)


def _blamed_logs(folder: SweepFolder, point: Point, state: State) -> list[Path]:
    if state.status == Status.OK:
        return []
    if job_log := _NAMED_JOB_LOG.search(state.reason):
        return [folder.path / job_log[1]]
    if rank := _BLAMED_RANK.match(state.reason):
        return [folder.log(point.id, int(rank[1]))]
    fault = first_fault(state.records)
    return [folder.log(point.id, fault.rank)] if fault else []


def _rank_logs(folder: SweepFolder, point: Point) -> list[Path]:
    return [folder.log(point.id, rank) for rank in range(point.processes)]


def _job_logs(folder: SweepFolder, point: Point) -> list[Path]:
    with suppress(FolderError, KeyError):  # a job.json is damaged, or the point has no job
        if not folder.shows_earlier_result(point.id):
            return [folder.job_log(*folder.owners()[point.id])]
    return []


def failure_note(folder: SweepFolder, log: Path) -> str:
    """Return text to append to a reason: the line of a job's log that best explains its end, and its path."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    except OSError:
        return f"; it left no log, so check that its nodes can write to {folder.path}"
    # srun's closing lines say only that a task ended.
    causes = [line for line in lines if ": task" not in line and "Terminating StepId" not in line]
    errors = [line for line in causes if "error" in line.lower()]
    cause = f": {one_line((errors or causes)[-1], 200)}" if causes else ""
    return f"{cause}; see {log.relative_to(folder.path)}"
