"""Notices who else computes while a point runs: its sweep's other jobs, and strangers on its GPU.

The runner watches, and the ranks read its notes from shared memory, so nothing is added to a timed run.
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
    """Whether someone is there, and when they were last seen, in memory that processes share."""

    def __init__(self) -> None:
        self._shared = multiprocessing.RawArray("d", [0, -math.inf])

    def note(self, present: bool) -> None:
        if present:
            self._shared[1] = time.monotonic()
        self._shared[0] = present

    def since(self, start: float) -> bool:
        return bool(self._shared[0] or self._shared[1] >= start)


class Interference:
    """The notes on one node's ranks. GPUs go by their PCI addresses."""

    def __init__(self, neighbours: Presence | None = None) -> None:
        self._neighbours = neighbours
        self._strangers: dict[str, Presence] = {}
        self._taken: dict[str, Presence] = {}

    def take(self, bus_id: str) -> None:
        """In a rank: have this GPU watched."""
        if bus_id in self._taken:
            self._taken[bus_id].note(True)

    def neighbours(self, start: float) -> bool | None:
        """Whether another job of the sweep has run since `start`. None where a scheduler places the jobs."""
        return self._neighbours.since(start) if self._neighbours else None

    def strangers(self, bus_id: str, start: float) -> bool | None:
        """Whether a stranger has been on this GPU since `start`. None if it cannot be watched."""
        return self._strangers[bus_id].since(start) if bus_id in self._strangers else None

    @contextmanager
    def watching(self, ranks: int) -> Iterator[None]:
        """Watch the GPUs that ranks take. Enter this before they start, and only if they may take any."""
        cards = [gpu for gpu in gpus.installed() if not gpu.mig]
        self._strangers = {gpu.bus_id: Presence() for gpu in cards}
        self._taken = {gpu.bus_id: Presence() for gpu in cards}
        census = GpuWatcher(cards, ranks)

        def look() -> None:
            taken = [gpu for gpu in cards if self._taken[gpu.bus_id].since(math.inf)]
            for gpu, present in census.look(taken).items():
                self._strangers[gpu.bus_id].note(present)

        def watch(done: threading.Event) -> None:
            while cards and not done.wait(_TICK_S):
                look()

        look()
        with processes.watched_by(watch):
            yield


class GpuWatcher:
    """Tells strangers from this process's descendants, none of which may be on a GPU when it is made."""

    def __init__(self, cards: list[gpus.Gpu], ranks: int) -> None:
        self._ranks = ranks
        self._earlier = {gpu: set(gpu.pids()) for gpu in cards}
        self._users: set[int] = set()  # our processes that have opened CUDA
        self._listed: dict[gpus.Gpu, list[int]] = {}
        self._found: dict[gpus.Gpu, bool] = {}

    def look(self, taken: list[gpus.Gpu]) -> dict[gpus.Gpu, bool]:
        """Whether there is a stranger, for each GPU that is taken or had one from the start."""
        listed = {gpu: gpu.pids() for gpu in taken}
        if listed != self._listed:  # listing our processes reads every one on the machine
            self._listed, self._found = listed, self._newcomers(listed)
        stayed = {gpu: pids.intersection(gpu.pids()) for gpu, pids in self._earlier.items() if pids}
        return {gpu: bool(stayed.get(gpu) or self._found.get(gpu)) for gpu in [*stayed, *taken]}

    def _newcomers(self, listed: dict[gpus.Gpu, list[int]]) -> dict[gpus.Gpu, bool]:
        ours = {process.pid for process in processes.descendants()}
        # One that is exiting has closed its files before NVML forgets it.
        self._users = {pid for pid in ours if pid in self._users or _opened_cuda(pid)}
        still = {gpu: gpu.pids() for gpu in listed}  # one of ours may have ended meanwhile
        listed = {gpu: [pid for pid in pids if pid in still[gpu]] for gpu, pids in listed.items()}
        everyone = {pid for pids in listed.values() for pid in pids}
        if everyone & self._users:
            return {gpu: not ours.issuperset(pids) for gpu, pids in listed.items()}
        # NVML's ids are not ours, and may even be all the same, so only their number tells.
        count = max([len(everyone), *map(len, listed.values())])
        return dict.fromkeys(listed, count > max(len(self._users), self._ranks))


def _opened_cuda(pid: int) -> bool:
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink() == Path("/dev/nvidia-uvm"):
                    return True
    return False
