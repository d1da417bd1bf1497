"""Keeps the CSV and the terminal current while jobs run."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.text import Text

from launcher.monitor.locking import Cancelled
from launcher.monitor.progress_line import ProgressLine
from launcher.planning.jobs import Job
from results.display.terminal import STYLES
from results.display.views import view_of
from results.store import retries
from results.store.folder import SweepFolder
from results.store.records import Ending, Point, Status
from results.tables.merge import Merge

# Rewriting the CSV after every point of a huge sweep would be quadratic. It gets this share of the time.
_WRITE_SHARE = 0.2


class Monitor:
    def __init__(self, folder: SweepFolder, console: Console, bar: bool = True) -> None:
        self.folder, self.console, self.merge = folder, console, Merge(folder, latest=True)
        self._shows_bar = bar and console.is_terminal
        self._watched: list[deque[deque[str]]] = []
        self._announced = {point for point, state in self.merge.states.items() if state.final}
        self._line = ProgressLine(len(self.merge.points) - len(self._announced))
        self._warned: set[int] = set()
        self._unwritten, self._next_write = True, 0.0
        for point, state in self.merge.states.items():
            if state.status == Status.RUNNING:  # a queued job got there first
                self._line.start(point)
        self._bar = Live(self._line, console=console, transient=True, refresh_per_second=2)

    def __enter__(self) -> "Monitor":
        if self._shows_bar:
            self._bar.start(refresh=True)
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self._shows_bar:
            self._bar.stop()
        self.folder.require()  # its loss explains any other error
        self.merge = Merge(self.folder)
        self.folder.write_with_reserve(self.merge.write)

    def watch(self, *tasks: Iterable[str]) -> None:
        """Follow tasks that start in this order, and each run their points in turn.

        So only each one's first unfinished point needs looking at, up to the first that has not started.
        """
        self._watched.append(deque(map(deque, tasks)))

    def wait_for(self, what: str, why: str) -> None:
        """Say what the sweep is waiting for. The progress line keeps saying so until `stop_waiting`."""
        self._line.idle = f"waiting for {what}"
        self.console.print(Text(f"Waiting for {what}, {why}", "yellow"), soft_wrap=True)

    def stop_waiting(self) -> None:
        self._line.idle = ""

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
        if point in self._announced:
            return True
        if self.merge.refresh(point):
            self._unwritten = True
            self._show(point)
        return self.merge.states[point].final

    def _show(self, point: str) -> None:
        row, ranks = self.merge.rows[point], self.merge.points[point].n_gpus
        if row.get("shared") and ranks not in self._warned:
            self._warned.add(ranks)
            devices = "cores" if str(row["device"]).startswith("cpu") else "GPUs"
            warning = f"warning: {ranks} ranks share fewer {devices}; their times say nothing about scaling"
            self.console.print(warning, style="yellow", soft_wrap=True)
        state = self.merge.states[point]
        if not state.final:
            (self._line.start if state.status == Status.RUNNING else self._line.stop)(point)
            return
        self._announced.add(point)
        self._line.finish(point, state)
        status = str(row["status"])
        detail = view_of(self.merge).progress(row) if status == Status.OK else str(row["reason"])
        count = f"[{self._line.done}/{self._line.total}]"
        line = f"{count} {point}  ", (status, STYLES.get(status, "red")), f"  {detail}"
        self.console.print(Text.assemble(*line), soft_wrap=True)

    def _write(self) -> None:
        start = time.monotonic()
        with suppress(OSError):  # a full disk is for the jobs, and the last write, to report
            (Merge(self.folder) if retries.waiting(self.folder) else self.merge).write()
        self._unwritten = False
        self._next_write = start + (time.monotonic() - start) / _WRITE_SHARE
