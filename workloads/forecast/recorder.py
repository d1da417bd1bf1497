"""Records a rank's trace as it runs."""

import time
import timeit
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from workloads.forecast.trace import Boundary, Event
from workloads.probe.filler import calibration_work

T = TypeVar("T")
_YARDSTICK_CALLS = 16  # a few milliseconds


class Recorder:
    """Events, and the device's time at each. In a CUDA graph, every replay takes the times anew.

    On a CPU it also times the yardstick at each step: a core's speed can change by half within a second.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.rolling = device.type == "cuda", False
        self.events: list[Event] = []
        self._readings: list[Any] = []
        self._stretches: list[int | None] = []  # for each event, the reading at which its computing began
        self._yardstick = None if self.on_gpu else calibration_work(device)
        self._yardstick_s: dict[int, float] = {}  # by the place in `events`

    def record(self, run: Callable[[], T]) -> T:
        self.events, self._stretches, self._readings, self.rolling = [], [], [self._now()], True
        self._yardstick_s = {}
        result = run()
        self.note(Boundary())
        self.rolling = False
        return result

    def note(self, event: Event, timed: bool = True) -> None:
        """Record an event. Without `timed`, nothing was computed since the last event."""
        if self.rolling:
            self.events.append(event)
            self._stretches.append(len(self._readings) - 1 if timed else None)
            self._readings += [self._now()] if timed else []
            if self._yardstick and isinstance(event, Boundary):
                self._yardstick_s[len(self.events) - 1] = _warm_seconds(self._yardstick)
                self.skip()

    def skip(self) -> None:
        """What was done since the last event is no part of the rank's program."""
        if self.rolling:
            self._readings.append(self._now())

    def seconds(self, unrecorded_s: float | None) -> list[float]:
        """The computing before each event. The device must have finished.

        In a graph a reading takes as long as a small kernel. Given how long the run takes without any, the
        difference is taken evenly from between the readings.
        """
        gaps = np.array([self._between(*pair) for pair in pairwise(self._readings)])
        while unrecorded_s and (excess := gaps.sum() - unrecorded_s) > 1e-4 * unrecorded_s:
            gaps = np.maximum(gaps - excess / np.count_nonzero(gaps), 0)
        return [0.0 if stretch is None else float(gaps[stretch]) for stretch in self._stretches]

    def yardstick_s(self) -> list[float]:
        """What the yardstick took at about the time of each event. Empty on a GPU."""
        places, seconds = list(self._yardstick_s), list(self._yardstick_s.values())
        return np.interp(range(len(self.events)), places, seconds).tolist() if places else []

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        now = torch.cuda.Event(enable_timing=True, external=True)
        now.record()
        return now

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1e3 if self.on_gpu else end - start)


def _warm_seconds(call: Callable[[], None]) -> float:
    timeit.timeit(call, number=_YARDSTICK_CALLS // 2)  # the step has left the caches cold
    return timeit.timeit(call, number=_YARDSTICK_CALLS) / _YARDSTICK_CALLS
