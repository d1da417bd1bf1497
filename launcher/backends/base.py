"""This module defines the interface between the launcher and a backend, which runs its jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from launcher.config.schema import LAUNCHERS
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job
from results.store.folder import SweepFolder
from results.store.records import Point
from workloads.config import LauncherSpec
from workloads.spec import BadInput, locate


class Refused(BadInput):
    """The scheduler accepted none of the jobs."""


@dataclass(frozen=True)
class Launch:
    """A Launch holds jobs that are ready to run, and the function that starts them."""

    jobs: list[Job]
    start: Callable[[Monitor, list[Job]], None]
    detach: bool = False  # whether to return once a scheduler has the jobs
    notes: Sequence[str] = ()  # for the user, before the jobs start


class Queued(Protocol):
    """A Queued job is one that a scheduler has accepted. Its `str` is a sentence about its state."""

    points: list[Point]  # its unfinished points
    state: str  # the scheduler's name for its state; empty until the scheduler has been asked

    @property
    def scheduler_id(self) -> str: ...


class Backend(Protocol):
    """A Backend runs a sweep's jobs. The default methods suit jobs that end with the launcher.

    Its config keys, and what it requires of a plan, are declared in its `LauncherSpec`.
    """

    name: str  # the backend's name in messages

    def check(self, folder: SweepFolder, detach: bool) -> None:
        """Raise `BadInput` if jobs cannot use the folder, or cannot outlive the launcher under `detach`."""
        if detach:
            raise BadInput("--detach needs a sweep on Slurm; local ranks end with their launcher")

    def preview(self, points: list[Point], isolate: bool) -> Launch:
        """Return the jobs of a dry run, with a `start` that only shows them. This needs no scheduler."""
        ...

    def warnings(self, points: list[Point]) -> list[str]:
        """Return a warning for each thing that would stop a real run on this machine."""
        return []

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        """Check all that can be checked before the first job starts, and return the jobs."""
        ...

    def follow(self, monitor: Monitor) -> None:
        """Wait until the queued jobs have finished."""

    def leave(self, monitor: Monitor) -> None:
        """Arrange for the CSV files to be completed, as the launcher is about to leave jobs queued."""

    def queued(self, folder: SweepFolder) -> Sequence[Queued]:
        """Return the submitted jobs that have unfinished points, without asking the scheduler."""
        return []

    def look_up(self, folder: SweepFolder, settle: bool) -> Sequence[Queued]:
        """Return the queued jobs with their states. Raise `SchedulerError` if the scheduler cannot be asked.

        With `settle`, also end the points of jobs that have ended, and omit those jobs. That needs the
        folder's lock.
        """
        return []

    def cancel(self, folder: SweepFolder, settle: bool, spare: Sequence[str] = ()) -> list[str]:
        """Cancel the queued jobs, and return their ids.

        With `settle`, also end the points of jobs that had already ended, except for the jobs in `spare`.
        """
        return []


def backend_of(points: Sequence[Point]) -> Backend:
    """Return the backend of these points. All points of a sweep have the same one."""
    launcher = LauncherSpec.of(points[0].config["launcher"])
    backend: Backend = locate(LAUNCHERS[launcher.name].BACKEND)()
    return backend
