"""This module times the parts of a running pipeline, without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn


class Stopwatch:
    """A Stopwatch adds up the time that each run spends in each part of the pipeline."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._runs: list[dict[str, list[Any]]] = []  # each part's marks: start, stop, start, ...

    def watch_module(self, part: str, module: nn.Module) -> None:
        module.register_forward_pre_hook(lambda *_: self._mark(part), prepend=True)
        module.register_forward_hook(lambda *_: self._mark(part))

    def watched(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*args: Any, **options: Any) -> Any:
            self._mark(part)
            result = function(*args, **options)
            self._mark(part)
            return result

        return timed

    def new_run(self) -> None:
        self._runs.append(defaultdict(list))

    def seconds(self, part: str, last: int) -> list[float]:
        """Return the time spent in a part in each of the `last` runs. The device must be idle."""
        runs = (run[part] for run in self._runs[-last:] if part in run)
        return [sum(map(self._between, marks[::2], marks[1::2])) for marks in runs]

    def _mark(self, part: str) -> None:
        mark = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if not isinstance(mark, float):
            mark.record()
        self._runs[-1][part].append(mark)

    def _between(self, start: Any, stop: Any) -> float:
        return float(start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start)
