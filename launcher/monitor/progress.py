"""Keeps the CSV current while jobs run, and tells a listener what happens. It prints nothing."""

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
    """Receives the progress of a run. This class ignores it; a subclass overrides what it wants."""

    def began(self, merge: Merge) -> None:
        """The jobs are about to start, and `merge` has the folder's rows so far."""

    def changed(self, merge: Merge, point: str) -> None:
        """A point has started or finished, or is pending again."""

    def ended(self) -> None:
        """The run is over, however it ended."""

    def wrote(self, merge: Merge) -> None:
        """These are the final rows, which go to results.csv."""

    def waiting(self, what: str, why: str) -> None:
        """No job can start until `stopped_waiting` is called."""

    def stopped_waiting(self) -> None:
        """The wait is over."""

    def say(self, text: str, style: str = "") -> None:
        """A backend has a line for the user, in one of rich's styles."""

    def quote(self, text: str) -> None:
        """Receive the text of a file, which must be shown with its lines unchanged."""

    def note(self, text: str) -> None:
        self.say(f"note: {text}", "yellow")


SILENT = Listener()


class Monitor:
    def __init__(self, folder: SweepFolder, listener: Listener = SILENT) -> None:
        self.folder, self.listener, self.merge = folder, listener, Merge(folder, latest=True)
        self._watched: list[deque[deque[str]]] = []
        self._finished = {point for point, state in self.merge.states.items() if state.final}
        self._unwritten, self._next_write = True, 0.0

    def __enter__(self) -> "Monitor":
        self.listener.began(self.merge)
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.listener.ended()
        self.folder.require()  # its loss explains any other error
        self.merge = Merge(self.folder)
        self.listener.wrote(self.merge)
        self.folder.reserve.write(self.merge.write)

    def watch(self, *tasks: Iterable[str]) -> None:
        """Follow tasks that start in this order, and each run their points in turn.

        So only each one's first unfinished point needs looking at, up to the first that has not started.
        """
        self._watched.append(deque(map(deque, tasks)))

    def check(self) -> None:
        """Raise if the sweep must stop: it was cancelled, or its folder has gone."""
        self.folder.require()
        if self.folder.cancel_request.exists():
            raise Cancelled

    def poll(self) -> None:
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
        """Whether every point that is watched has finished."""
        return not any(map(any, self._watched))

    def status(self, point: Point) -> str:
        return self.merge.states[point.id].status

    def unfinished(self, jobs: Iterable[Job]) -> list[Point]:
        return [point for job in jobs for point in job.points if not self._refresh(point.id)]

    def end(self, point: Point, ending: Ending) -> None:
        self.folder.write_ending(point.id, ending)
        self._refresh(point.id)

    def _refresh(self, point: str) -> bool:
        """Whether the point is finished."""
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
        with suppress(OSError):  # a full disk is for the jobs, and the last write, to report
            (Merge(self.folder) if retries.waiting(self.folder) else self.merge).write()
        self._unwritten = False
        self._next_write = start + (time.monotonic() - start) / _WRITE_SHARE
