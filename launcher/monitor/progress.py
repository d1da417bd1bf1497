"""This module keeps the CSV files current while jobs run, and reports to a listener. It prints nothing."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType

from launcher.monitor.locking import Cancelled
from launcher.planning.jobs import Job
from results.store import retries
from results.store.folder import SweepFolder
from results.store.records import Ending, Point, Status
from results.tables.merge import Merge

# Rewriting the CSV after every point of a huge sweep would be quadratic. It gets this share of the time.
_WRITE_SHARE = 0.2


class Listener:
    """A Listener receives the progress of a run. This class ignores it, and subclasses override methods."""

    def began(self, merge: Merge) -> None:
        """Receive the folder's rows so far, just before the jobs start."""

    def changed(self, merge: Merge, point: str) -> None:
        """Receive a point that has started, has finished, or is pending again."""

    def ended(self) -> None:
        """Learn that the run is over, whether or not it succeeded."""

    def wrote(self, merge: Merge) -> None:
        """Receive the final rows, which go to results.csv."""

    def waiting(self, what: str, why: str) -> None:
        """Learn that no job can start until `what` is free. `stopped_waiting` is called when it is."""

    def stopped_waiting(self) -> None:
        """Learn that the devices are free and jobs can start."""

    def say(self, text: str, style: str = "") -> None:
        """Receive a message for the user, with the name of one of rich's styles."""

    def quote(self, text: str) -> None:
        """Receive the text of a file, which must be shown with its lines unchanged."""

    def note(self, text: str) -> None:
        self.say(f"note: {text}", "yellow")


SILENT = Listener()


class Monitor:
    """A Monitor follows the points of one run. As a context manager, it writes the CSV files on exit."""

    def __init__(self, folder: SweepFolder, listener: Listener = SILENT) -> None:
        self.folder = folder
        self.listener = listener
        self.merge = Merge(folder, latest=True)
        self._watched: list[deque[deque[str]]] = []
        self._finished = {point for point, state in self.merge.states.items() if state.final}
        self._unwritten = True
        self._next_write = 0.0

    def __enter__(self) -> "Monitor":
        self.listener.began(self.merge)
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.listener.ended()
        self.folder.require()  # if the folder has gone, that explains any other error
        self.merge = Merge(self.folder)
        self.listener.wrote(self.merge)
        self.folder.reserve.write(self.merge.write)

    def watch(self, *tasks: Iterable[str]) -> None:
        """Follow tasks that start in this order, and that each run their points in turn.

        A poll then only reads the first unfinished point of each task, up to the first task that has not
        started.
        """
        self._watched.append(deque(map(deque, tasks)))

    def check(self) -> None:
        """Raise `Cancelled` or `FolderGone` if the sweep must stop."""
        self.folder.require()
        if self.folder.cancel_request.exists():
            raise Cancelled

    def poll(self) -> None:
        """Read the watched points that may have changed, and write the CSV files if that is due."""
        self.check()
        for tasks in self._watched:
            for queue in tasks:
                while queue and self._refresh(queue[0]):
                    queue.popleft()
                if queue and self.merge.states[queue[0]].status == Status.PENDING:
                    break
            while tasks and not tasks[0]:
                tasks.popleft()
        if self._unwritten and time.monotonic() >= self._next_write:
            self._write()

    @property
    def done(self) -> bool:
        """Return whether every watched point has finished."""
        return not any(map(any, self._watched))

    def status(self, point: Point) -> str:
        return self.merge.states[point.id].status

    def unfinished(self, jobs: Iterable[Job]) -> list[Point]:
        return [point for job in jobs for point in job.points if not self._refresh(point.id)]

    def end(self, point: Point, ending: Ending) -> None:
        self.folder.write_ending(point.id, ending)
        self._refresh(point.id)

    def _refresh(self, point: str) -> bool:
        """Read a point again, tell the listener of any change, and return whether the point has finished."""
        if point in self._finished:
            return True
        if self.merge.refresh(point):
            self._unwritten = True
            self.listener.changed(self.merge, point)
            if self.merge.states[point].final:
                self._finished.add(point)
        return self.merge.states[point].final

    def _write(self) -> None:
        start = time.monotonic()
        with suppress(OSError):  # the jobs and the final write report a full disk
            # During a retry, the CSV files show the earlier result, which `self.merge` ignores.
            shown = Merge(self.folder) if retries.waiting(self.folder) else self.merge
            shown.write()
        self._unwritten = False
        self._next_write = start + (time.monotonic() - start) / _WRITE_SHARE
