"""This module measures how long a node's ranks were frozen by a suspended job or a stop signal.

The runner watches, and the ranks read its total from shared memory, so a timed run has no extra work.
"""

import multiprocessing
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from workloads.runtime import processes

_TICK_S = 0.2
_GAP_S = 1.5  # a longer tick means that the watcher was frozen; load alone does not delay it so much
_STOPPED_TIMEOUT_S = 60  # a process that stays stopped for longer is hung
_LISTING_SHARE = 0.01  # of the watcher's time: listing our processes reads every one on the machine


class Frozen(Exception):
    """Frozen is raised if the ranks were frozen during a point's timed runs, so that the point runs again."""


class Watch:
    """A Watch counts the time that one node's ranks are frozen. Points in `last_tries` are not run again."""

    def __init__(self, last_tries: Collection[str] = ()) -> None:
        self.last_tries = last_tries
        self.hung = False
        self._shared = multiprocessing.RawArray("d", [0.0, time.monotonic()])  # the count; the last tick

    def seconds(self) -> float:
        """Return the time spent frozen so far.

        A rank may resume before the watcher does, so a tick that is overdue already counts.
        """
        gap = time.monotonic() - self._shared[1]
        return float(self._shared[0] + (gap if gap > _GAP_S else 0))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Watch this process and its descendants for the length of the block."""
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
            stopped = any(map(_is_stopped, watched))
            now = time.monotonic()
            gap = now - self._shared[1]
            stopped_s = stopped_s + min(gap, _GAP_S) if stopped else 0.0
            self.hung = stopped_s > _STOPPED_TIMEOUT_S
            if gap > _GAP_S or (stopped and not self.hung):
                self._shared[0] += gap
            self._shared[1] = now


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


_watch: Watch | None = None


def follow(watch: Watch | None) -> None:
    """Make `seconds` read this watch from now on. A rank calls this."""
    global _watch
    _watch = watch


def seconds() -> float:
    """Return the time that this rank's node has spent frozen, or 0 if no runner watches."""
    return _watch.seconds() if _watch else 0.0


def check(point: str, frozen_s: float) -> str:
    """Raise `Frozen` if timed runs were frozen. On a point's last try, return a warning for its row."""
    if not frozen_s:
        return ""
    message = f"the ranks were frozen for about {frozen_s:.1f} s of the timed runs"
    if _watch and point not in _watch.last_tries:
        raise Frozen(message)
    return f"{message}, so the latency may be too long"
