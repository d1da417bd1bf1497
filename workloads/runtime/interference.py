"""This module detects what else runs during a point: its sweep's other jobs, or processes on its GPU.

The runner watches, and the ranks read its findings from shared memory, so a timed run has no extra work.
"""

import math
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workloads.runtime import gpus, processes

_TICK_S = 0.5


class Presence:
    """A Presence records, in shared memory, whether something is running and when it was last seen."""

    def __init__(self) -> None:
        self._shared = multiprocessing.RawArray("d", [0, -math.inf])

    def note(self, present: bool) -> None:
        if present:
            self._shared[1] = time.monotonic()
        self._shared[0] = present

    def since(self, start: float) -> bool:
        """Return whether it is running now, or was seen after `start`."""
        return bool(self._shared[0] or self._shared[1] >= start)


class Interference:
    """An Interference holds the findings for one node's ranks. It names GPUs by their PCI addresses."""

    def __init__(self, neighbours: Presence | None = None) -> None:
        self._neighbours = neighbours
        self._others: dict[str, Presence] = {}
        self._taken: dict[str, Presence] = {}

    def watch_gpu(self, bus_id: str) -> None:
        """Ask the runner to watch this GPU. A rank calls this."""
        if bus_id in self._taken:
            self._taken[bus_id].note(True)

    def neighbours(self, start: float) -> bool | None:
        """Return whether another job of the sweep has run since `start`, or None under a scheduler."""
        return self._neighbours.since(start) if self._neighbours else None

    def other_processes(self, bus_id: str, start: float) -> bool | None:
        """Return whether another process has used this GPU since `start`, or None if that is unknown."""
        return self._others[bus_id].since(start) if bus_id in self._others else None

    @contextmanager
    def watching(self, ranks: int) -> Iterator[None]:
        """Watch the GPUs that ranks use. Enter this before the ranks start, and only if they may use GPUs."""
        cards = [gpu for gpu in gpus.installed() if not gpu.mig]
        self._others = {gpu.bus_id: Presence() for gpu in cards}
        self._taken = {gpu.bus_id: Presence() for gpu in cards}
        watcher = GpuWatcher(cards, ranks)

        def look() -> None:
            taken = [gpu for gpu in cards if self._taken[gpu.bus_id].since(math.inf)]
            for gpu, present in watcher.look(taken).items():
                self._others[gpu.bus_id].note(present)

        def watch(done: threading.Event) -> None:
            while cards and not done.wait(_TICK_S):
                look()

        look()
        with processes.watched_by(watch):
            yield


class GpuWatcher:
    """A GpuWatcher tells other processes on a GPU from this process's descendants.

    Create it before any descendant uses a GPU.
    """

    def __init__(self, cards: list[gpus.Gpu], ranks: int) -> None:
        self._ranks = ranks
        self._earlier = {gpu: set(gpu.pids()) for gpu in cards}
        self._users: set[int] = set()  # our processes that have opened CUDA
        self._listed: dict[gpus.Gpu, list[int]] = {}
        self._found: dict[gpus.Gpu, bool] = {}

    def look(self, taken: list[gpus.Gpu]) -> dict[gpus.Gpu, bool]:
        """Return whether another process is on each GPU that is `taken`, or that was busy at the start."""
        listed = {gpu: gpu.pids() for gpu in taken}
        if listed != self._listed:  # listing our processes reads every one on the machine
            self._listed = listed
            self._found = self._newcomers(listed)
        stayed = {gpu: pids.intersection(gpu.pids()) for gpu, pids in self._earlier.items() if pids}
        return {gpu: bool(stayed.get(gpu) or self._found.get(gpu)) for gpu in [*stayed, *taken]}

    def _newcomers(self, listed: dict[gpus.Gpu, list[int]]) -> dict[gpus.Gpu, bool]:
        ours = {process.pid for process in processes.descendants()}
        # Known users are kept, because an exiting process closes its files before NVML forgets it.
        self._users = {pid for pid in ours if pid in self._users or _opened_cuda(pid)}
        # One of our processes may have ended since the GPUs were listed.
        listed = {gpu: _still_on(gpu, pids) for gpu, pids in listed.items()}
        everyone = {pid for pids in listed.values() for pid in pids}
        if everyone & self._users:
            return {gpu: not ours.issuperset(pids) for gpu, pids in listed.items()}
        # In a container NVML reports other ids than ours, or one id for all, so only their count can be used.
        count = max([len(everyone), *map(len, listed.values())])
        return dict.fromkeys(listed, count > max(len(self._users), self._ranks))


def _still_on(gpu: gpus.Gpu, pids: list[int]) -> list[int]:
    current = gpu.pids()
    return [pid for pid in pids if pid in current]


def _opened_cuda(pid: int) -> bool:
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink() == Path("/dev/nvidia-uvm"):
                    return True
    return False
