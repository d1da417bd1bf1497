"""This module says where a row came from: its sweep, start time, commit, version of torch and Slurm job."""

import os
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import JobRecord, Point
from results.store.state import State

COMMIT_VARIABLE = "SHARDSWEEP_COMMIT"  # it passes the commit from a runner to its ranks

_GIT_TIMEOUT_S = 30


class Origins:
    """An Origins object gives the origin columns of one folder's rows."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._name = folder.path.resolve().name

    def of(self, point: Point, state: State) -> dict[str, str | None]:
        """Return a row's origin cells. A cell is None if the folder did not store it."""
        cells: dict[str, str | None] = {"sweep": point.origin.get("sweep", self._name)}
        cells |= dict.fromkeys(("started_at", "commit", "torch_version", "slurm_job_id"))
        if state.records:
            first = state.records[0]
            started = min(record.started for record in state.records)
            with suppress(ValueError, OverflowError):  # a damaged time may lie beyond the calendar
                cells["started_at"] = datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds")
            cells["commit"] = first.commit or None
            cells["torch_version"] = first.environment.get("torch")
            cells["slurm_job_id"] = first.slurm_job_id or None
        if not cells["slurm_job_id"]:  # the job may have ended before any rank wrote a record
            cells["slurm_job_id"] = self._job_id(point) or point.origin.get("slurm_job_id")
        return cells

    def to_keep(self, point: Point, state: State) -> dict[str, str]:
        """Return the cells that records do not hold, as the `Point.origin` of a copy in another folder."""
        cells = self.of(point, state)
        return {name: str(cells[name]) for name in ("sweep", "slurm_job_id") if cells[name]}

    def _job_id(self, point: Point) -> str | None:
        if point.id not in self._owners or self._folder.shows_earlier_result(point.id):
            return None
        job, task = self._owners[point.id]
        return job.task_id(task) if job.slurm_id else None

    @cached_property
    def _owners(self) -> dict[str, tuple[JobRecord, int]]:
        with suppress(FolderError):  # a damaged job.json must not cost the table
            return self._folder.owners()
        return {}


def git_commit(directory: str) -> str:
    """Return the commit that is checked out in a directory, with `-dirty` if tracked files were edited.

    The result is empty if the directory is not in a repository, or if git is not installed.
    """
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(
            command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    head = re.search(rb"^# branch\.oid ([0-9a-f]{12})", done.stdout, re.M)
    if not head:
        return ""
    edited = re.search(rb"^[^#]", done.stdout, re.M)
    return head[1].decode() + ("-dirty" if edited else "")


def inherited_commit() -> str:
    """Return the commit that this rank's runner found when it started."""
    return os.environ.get(COMMIT_VARIABLE, "")


def current_slurm_job() -> str:
    """Return the id of the Slurm job that this process runs in, as squeue shows it, or an empty string."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID", "")
