"""This module stops a runner from writing rows once another runner has replaced it.

A replaced runner can still be alive, for example on a node that lost its connection to Slurm. Each start of a
job therefore leaves a marker file, and a runner and its ranks write only while their marker exists.
"""

import os
from itertools import chain
from pathlib import Path

from results.store import files
from results.store.records import JobKind, JobRecord

RUNNER_VARIABLE = "SHARDSWEEP_RUNNER"  # it passes the marker's path from a runner to its ranks


class Replaced(OSError):
    """This runner must stop, because its points were ended or given to another runner."""


class Fence:
    """A Fence tells a runner and its ranks whether they may still write a point."""

    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._points_of_later_jobs: dict[Path, set[str]] = {}

    @classmethod
    def inherited(cls, jobs: Path) -> "Fence | None":
        """Return the fence of the runner that started this process, if its job is in the directory `jobs`."""
        marker = Path(os.environ.get(RUNNER_VARIABLE, ""))
        return cls(marker) if marker.parent.parent == jobs else None

    @classmethod
    def take_over(cls, directory: Path, job: JobRecord, reserve: files.DiskReserve) -> "Fence":
        """Leave a marker for this start of the job in its directory, and remove those of earlier starts."""
        name, restarts = "attached", 0
        if job.kind == JobKind.BATCH:
            name = os.environ.get("SLURM_JOB_ID", "")
            restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        marker = directory / f".runner-{name}.{restarts}"
        reserve.write(marker.touch)
        for other in directory.glob(f"{marker.stem}.*"):
            if int(other.suffix[1:]) > restarts:
                marker.unlink(missing_ok=True)
                raise Replaced(f"Slurm job {name} has started again elsewhere, so this runner stops")
            if other != marker:
                other.unlink(missing_ok=True)
        os.environ[RUNNER_VARIABLE] = str(marker)
        return cls(marker)

    def allows(self, point: str, job_dirs: list[Path]) -> bool:
        """Return False if the job has started again, or if a later one of `job_dirs` lists the point."""
        for directory in job_dirs:
            is_later = job_number(directory) > job_number(self._marker.parent)
            if is_later and directory not in self._points_of_later_jobs:
                job = files.read_json(directory / "job.json")
                if job:
                    self._points_of_later_jobs[directory] = set(chain(*job["tasks"]))
        reassigned = any(point in points for points in self._points_of_later_jobs.values())
        return not reassigned and files.exists(self._marker)


def job_number(directory: Path) -> int:
    """Return the number that a job's directory starts with. Later jobs have higher numbers."""
    return int(directory.name.partition("-")[0])
