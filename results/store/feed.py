"""This module reads the points that a launcher adds to a running job, so that they run on the same ranks.

While a job's record says that it is `open`, the launcher may extend its last task or add a task. It only
ever appends, so the runner and each rank can read the record separately and still agree.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from results.store.folder import SweepFolder
from results.store.records import Point

_POLL_S = 0.05


@dataclass
class Feed:
    """A Feed hands out each point of one task of a job once."""

    job: str
    task: int
    taken: int = 0

    def poll(self, folder: SweepFolder) -> list[Point] | None:
        """Return the points that have come since the last call, or None if no more can come."""
        job = next(job for job in folder.jobs() if job.name == self.job)
        new = job.tasks[self.task][self.taken :] if self.task < len(job.tasks) else []
        if not new:
            return [] if job.open and self.task >= len(job.tasks) - 1 else None
        self.taken += len(new)
        by_id = {point.id: point for point in folder.plan.points}
        return [by_id[point] for point in new]

    def batches(self, folder: SweepFolder) -> Iterator[list[Point]]:
        """Yield the points as they come, until the task has ended."""
        while (points := self.poll(folder)) is not None:
            if points:
                yield points
            else:
                time.sleep(_POLL_S)
