"""What the launcher asks of a backend."""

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
    """The scheduler took none of the jobs."""


@dataclass(frozen=True)
class Launch:
    """Jobs, and the way to start them."""

    jobs: list[Job]
    start: Callable[[Monitor, list[Job]], None]
    detach: bool = False  # whether to return once a scheduler has the jobs
    notes: Sequence[str] = ()  # for the user, before the jobs start


class Queued(Protocol):
    """A job that was handed to a scheduler. As text, it says where it stands."""

    points: list[Point]  # those that it still owes
    state: str  # the scheduler's word for it, once that has been asked

    @property
    def scheduler_id(self) -> str: ...


class Backend(Protocol):
    """Runs a sweep's jobs. The default methods suit one whose jobs end with the launcher.

    A backend's keys, and what it asks of the plan, are in its `LauncherSpec`.
    """

    name: str  # as messages give it

    def check(self, folder: SweepFolder, detach: bool) -> None:
        """Refuse a folder that jobs could not use, or `detach` if they cannot outlive the launcher."""
        if detach:
            raise BadInput("--detach needs a sweep on Slurm; local ranks end with their launcher")

    def preview(self, points: list[Point], isolate: bool) -> Launch:
        """For a dry run: the jobs, with a `start` that only shows them. It may be on another machine."""
        ...

    def doubts(self, points: list[Point]) -> list[str]:
        """For a dry run: what would stop a real one on this machine."""
        return []

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        """Check all that can be checked before the first job, and return the jobs."""
        ...

    def follow(self, monitor: Monitor) -> None:
        """Wait for the queued jobs."""

    def leave(self, monitor: Monitor) -> None:
        """See to it that the CSV files are completed, as the launcher is about to leave its jobs queued."""

    def queued(self, folder: SweepFolder) -> Sequence[Queued]:
        """The jobs that still owe a result, by the folder alone."""
        return []

    def look_up(self, folder: SweepFolder, settle: bool) -> Sequence[Queued]:
        """Those jobs, with their states. Raises `SchedulerError` if the scheduler cannot be asked.

        With `settle`, which needs the folder's lock, end the points of jobs that have ended, and omit those.
        """
        return []

    def cancel(self, folder: SweepFolder, settle: bool, spare: Sequence[str] = ()) -> list[str]:
        """End the queued jobs, and return their ids. `settle` is as above, except for those and `spare`."""
        return []


def backend_of(points: Sequence[Point]) -> Backend:
    """The backend of a sweep's points, which all have the same."""
    launcher = LauncherSpec.of(points[0].config["launcher"])
    backend: Backend = locate(LAUNCHERS[launcher.name].BACKEND)()
    return backend
