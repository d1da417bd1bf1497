"""This module counts what a search has spent, and stops its jobs when the budget is used up."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from results import units
from results.store.folder import SweepFolder
from results.store.records import Point, Status
from results.store.state import read_state
from workloads.spec import BadInput

_POLL_S = 0.5


class Budget:
    """A Budget limits the wall time of a search, or the GPU time of its runs.

    It belongs to the folder, so it also counts the runs of earlier commands.
    """

    def __init__(self, text: str | None = None) -> None:
        self.text = text
        gpu_seconds = units.parse(text or "", {"gpuh": 3600})
        self._counts_gpus = not math.isnan(gpu_seconds)
        self._limit = gpu_seconds if self._counts_gpus else units.parse(text or "", units.SECONDS)
        if text is None:
            self._limit = math.inf
        elif not 0 < self._limit < math.inf:
            raise BadInput(f"--budget {text} must be a time or a number of GPU-hours, as in 30min or 8gpuh")
        self.ran_out = False  # whether a round was stopped or left out for lack of budget
        self._began = time.monotonic()
        self._earlier_s = 0.0
        self._last_round = 0.0
        self._folders: list[SweepFolder] = []
        self._finished: dict[tuple[Path, str], float] = {}

    def track(self, folder: SweepFolder) -> None:
        """Count this folder's runs, both those that it holds and those to come."""
        self._folders.append(folder)
        self._earlier_s += sum(self._seconds(folder, point) for point in folder.plan.points)

    def spent(self) -> float:
        if not self._counts_gpus:
            return self._earlier_s + time.monotonic() - self._began
        total = 0.0
        for folder in self._folders:
            total += sum(point.processes * self._seconds(folder, point) for point in folder.plan.points)
        return total

    def allows_round(self, share: float) -> bool:
        """Return whether another round may start in a stage that may use this share of the budget.

        A stage that must leave something over stops once a round like the last would take it past its share.
        """
        expected = self._last_round if share < 1 else 0
        allowed = self.spent() + expected < share * self._limit
        self.ran_out |= not allowed
        return allowed

    @contextmanager
    def enforced(self, folder: SweepFolder) -> Iterator[threading.Event]:
        """Cancel the block's run when the budget is used up. The event is set if that happened."""
        done, stopped = threading.Event(), threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_S):
                if self.spent() >= self._limit:
                    self.ran_out = True
                    stopped.set()
                    folder.cancel_request.touch()
                    return

        before = self.spent()
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield stopped
        finally:
            done.set()
            watcher.join()
            if stopped.is_set():
                folder.cancel_request.unlink(missing_ok=True)
        self._last_round = self.spent() - before

    def _seconds(self, folder: SweepFolder, point: Point) -> float:
        """Return how long a point's ranks have worked on it."""
        key = folder.path, point.id
        if key in self._finished:
            return self._finished[key]
        state = read_state(folder, point)
        now = time.time() if state.status == Status.RUNNING else 0
        seconds = max([0, *((record.ended or now) - record.started for record in state.records)])
        if state.status == Status.TIMEOUT:  # its ranks were killed before they could record an end
            seconds = point.config["timeout"]
        if state.final and state.status != Status.CANCELLED:
            self._finished[key] = seconds
        return float(seconds)
