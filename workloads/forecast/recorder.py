"""This module records a rank's trace while the rank runs."""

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
_CALIBRATION_CALLS = 16  # a few milliseconds


class Recorder:
    """A Recorder notes events and the device's time at each. In a CUDA graph, each replay times them again.

    On a CPU it also times the calibration kernel at each step, because a core's speed can change by half
    within a second.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._is_recording = False
        self.events: list[Event] = []
        self._readings: list[Any] = []
        self._starts: list[int | None] = []  # for each event, the reading at which the work before it began
        self._calibration = None if self.on_gpu else calibration_work(device)
        self._calibration_s: dict[int, float] = {}  # by the index in `events`

    def record(self, run: Callable[[], T]) -> T:
        """Call `run`, and replace the recorded events with those of this call."""
        self.events = []
        self._starts = []
        self._calibration_s = {}
        self._readings = [self._now()]
        self._is_recording = True
        result = run()
        self.note(Boundary())
        self._is_recording = False
        return result

    def note(self, event: Event, timed: bool = True) -> None:
        """Record an event. Pass `timed=False` if nothing was computed since the last one."""
        if not self._is_recording:
            return
        self.events.append(event)
        self._starts.append(len(self._readings) - 1 if timed else None)
        if timed:
            self._readings.append(self._now())
        if self._calibration and isinstance(event, Boundary):
            self._calibration_s[len(self.events) - 1] = _warm_seconds(self._calibration)
            self.skip()

    def skip(self) -> None:
        """Leave the time since the last event out of the trace."""
        if self._is_recording:
            self._readings.append(self._now())

    def seconds(self, unrecorded_s: float | None) -> list[float]:
        """Return the compute time before each event. The device must have finished.

        In a CUDA graph, each reading of the clock takes as long as a small kernel. If `unrecorded_s` gives
        the time of a run without readings, the excess is subtracted evenly from the intervals.
        """
        gaps = np.array([self._between(*pair) for pair in pairwise(self._readings)])
        while unrecorded_s and gaps.sum() - unrecorded_s > 1e-4 * unrecorded_s:
            excess = gaps.sum() - unrecorded_s
            gaps = np.maximum(gaps - excess / np.count_nonzero(gaps), 0)
        return [0.0 if start is None else float(gaps[start]) for start in self._starts]

    def calibration_s(self) -> list[float]:
        """Return the calibration kernel's time at about the moment of each event. It is empty on a GPU."""
        places, seconds = list(self._calibration_s), list(self._calibration_s.values())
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
    timeit.timeit(call, number=_CALIBRATION_CALLS // 2)  # the step has left the caches cold
    return timeit.timeit(call, number=_CALIBRATION_CALLS) / _CALIBRATION_CALLS
