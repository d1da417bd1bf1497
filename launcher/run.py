"""This module runs points. A new sweep, `append` and `resume` all call `run`, which prints nothing."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from launcher.backends.base import Launch, Refused, backend_of
from launcher.backends.standby import Standby
from launcher.config import secrets
from launcher.monitor import locking
from launcher.monitor.progress import SILENT, Listener, Monitor
from launcher.planning.stored import checked_plan, require_same_project
from results.columns import Row
from results.errors import SchedulerError
from results.store import copies, retries
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import Point
from results.tables.merge import Merge
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput, allow_imports_from


def run(
    folder: SweepFolder,
    points: Sequence[Point],
    listener: Listener = SILENT,
    launch: Launch | None = None,
    keep: Collection[str] = (),
    standby: Standby | None = None,
) -> list[Row]:
    """Run these points of the folder's plan afresh, wait for the folder's queued jobs, and return the rows.

    A point that goes wrong becomes a row. Raise `BadInput` if nothing can start, and `Cancelled` if the user
    runs `cancel`.

    A caller that has already called `prepare` for these points passes its result as `launch`. The points in
    `keep` show their earlier result until they have a new one. With `standby`, local ranks stay alive for the
    next call.
    """
    with ExitStack() as stack:
        queued = set() if folder.locked else stack.enter_context(claim(folder))
        to_start = [point for point in points if not point.skipped and point.id not in queued]
        launch = launch or prepare(to_start, folder.plan.isolate, folder=folder)
        launch = standby.adopt(launch) if standby else launch
        for note in (*copies.notes(folder), *launch.notes):
            listener.note(note)
        with _set_aside(folder, to_start, keep), _reserve(folder), Monitor(folder, listener) as monitor:
            _start_and_follow(monitor, launch)
    return [monitor.merge.rows[point.id] for point in points]


def _start_and_follow(monitor: Monitor, launch: Launch) -> None:
    backend = backend_of(monitor.folder.plan.points)
    launch.start(monitor, launch.jobs)
    if launch.detach:
        backend.leave(monitor)
        return
    try:
        backend.follow(monitor)
    except KeyboardInterrupt:  # the jobs stay in the queue
        backend.leave(monitor)
        raise


@contextmanager
def claim(folder: SweepFolder) -> Iterator[set[str]]:
    """Lock the folder, end the points whose launcher or job has gone, and yield the ids of queued points.

    A caller that chooses points by their state must do so inside this block, and leave out the queued ones.
    """
    with locking.lock(folder):
        backend = backend_of(checked_plan(folder).points)
        locking.settle_attached(folder)
        try:
            queued = backend.look_up(folder, settle=True)
        except SchedulerError as error:
            reason = f"the sweep may still have jobs, and {backend.name} cannot be asked: {error}"
            raise BadInput(reason) from None
        yield {point.id for task in queued for point in task.points}


def prepare(
    points: list[Point], isolate: bool, detach: bool = False, folder: SweepFolder | None = None
) -> Launch:
    """Check that the points can run, download what they need, and return their jobs.

    `folder` is None for a new sweep, whose folder does not exist yet.
    """
    if folder:
        _require_folders_launcher(points, folder)
        allow_imports_from(folder.plan.directory)
        require_same_project(folder, points)
        secrets.take_from_environment(folder, points)
    backend = backend_of(folder.plan.points if folder else points)
    launch = backend.prepare(points, isolate, detach, folder)
    for point in points:
        spec_of(point.config).fetch(config_of(point))
    return launch


def _require_folders_launcher(points: Sequence[Point], folder: SweepFolder) -> None:
    """Raise `BadInput` for a point of another launcher than the folder's first, as a merge may hold."""
    ours = folder.plan.points[0].launcher
    for point in points:
        if point.launcher != ours:
            raise BadInput(
                f"{point.id} has launcher={point.launcher}, and this folder runs launcher={ours}; "
                "resume the sweep that it came from, and merge again"
            )


@contextmanager
def _set_aside(folder: SweepFolder, points: Sequence[Point], keep: Collection[str]) -> Iterator[None]:
    """Make the points pending. Their earlier attempts are put back if the scheduler takes no job."""
    attempts = {point.id: retries.make_pending(folder, point, point.id in keep) for point in points}
    try:
        yield
    except Refused:
        for point_id, attempt in attempts.items():
            if attempt:
                folder.put_back(point_id, attempt)
        Merge(folder).write()
        raise
    for point in folder.plan.points:
        retries.tidy(folder, point)


@contextmanager
def _reserve(folder: SweepFolder) -> Iterator[None]:
    """Hold back some disk space for as long as a job may write to the folder."""
    folder.reserve.hold(len(folder.plan.points))
    try:
        yield
    finally:
        with suppress(OSError, FolderError):  # an error from the block itself is more informative
            if not backend_of(folder.plan.points).queued(folder):
                folder.reserve.release()
