"""Measures how long a node's ranks have been frozen: suspended with their job, or stopped by a signal.

The runner watches, and the ranks read its count from shared memory, so nothing is added to a timed run.
"""

import multiprocessing
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from workloads.runtime import processes

_TICK_S = 0.2
_GAP_S = 1.5  # a tick that takes this long was frozen too; a busy machine does not delay one so much
_PATIENCE_S = 60  # a process that stays stopped for longer is hung
_LISTING_SHARE = 0.01  # of the watcher's time: listing our processes reads every one on the machine


class Frozen(Exception):
    """The ranks were frozen during a point's timed runs, so it should run again."""


class Watch:
    """One node's count. The points in `last_tries` will not be run again."""

    def __init__(self, last_tries: Collection[str] = ()) -> None:
        self.last_tries = last_tries
        self.hung = False
        self._shared = multiprocessing.RawArray("d", [0.0, time.monotonic()])  # the count; the last tick

    def seconds(self) -> float:
        """The time spent frozen so far. A rank may thaw before the watcher, so a late tick counts already."""
        gap = time.monotonic() - self._shared[1]
        return float(self._shared[0] + (gap if gap > _GAP_S else 0))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Watch this process and all under it."""
        with processes.watched_by(self._watch):
            yield

    def _watch(self, done: threading.Event) -> None:
        watched: list[psutil.Process] = []
        next_listing = stopped_s = 0.0
        while not done.wait(_TICK_S):
            if time.monotonic() >= next_listing:
                start = time.thread_time()
                watched = processes.descendants()
                next_listing = time.monotonic() + (time.thread_time() - start) / _LISTING_SHARE
            stopped, now = any(map(_is_stopped, watched)), time.monotonic()
            gap = now - self._shared[1]
            stopped_s = stopped_s + min(gap, _GAP_S) if stopped else 0.0
            self.hung = stopped_s > _PATIENCE_S
            if gap > _GAP_S or (stopped and not self.hung):
                self._shared[0] += gap
            self._shared[1] = now


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


_watch: Watch | None = None


def follow(watch: Watch | None) -> None:
    """In a rank: read this count from now on."""
    global _watch
    _watch = watch


def seconds() -> float:
    """The time that this rank's node has spent frozen; 0 where no runner watches."""
    return _watch.seconds() if _watch else 0.0


def check(point: str, frozen_s: float) -> str:
    """Raise `Frozen` if timed runs were frozen. On a point's last try, return a warning for its row."""
    if not frozen_s:
        return ""
    said = f"the ranks were frozen for about {frozen_s:.1f} s of the timed runs"
    if _watch and point not in _watch.last_tries:
        raise Frozen(said)
    return f"{said}, so the latency may be too long"
