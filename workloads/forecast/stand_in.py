"""A rank's mesh without peers: torch's fake process group takes the collectives, and a tape notes them."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

from parallel.comm import Group, Traffic, Transfer
from parallel.layout import Layout
from parallel.mesh import Mesh
from workloads.forecast.trace import Boundary, Event, Start, Wait

T = TypeVar("T")


class Tape:
    """Events, and the device's time at each. In a CUDA graph, every replay takes the times anew."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.rolling = device.type == "cuda", False
        self.events: list[Event] = []
        self._stretches: list[tuple[Any, Any]] = []
        self._since: Any = None

    def record(self, run: Callable[[], T]) -> T:
        self.events, self._stretches, self.rolling = [], [], True
        self._since = self._now()
        result = run()
        self.note(Boundary())
        self.rolling = False
        return result

    def note(self, event: Event, timed: bool = True) -> None:
        """Without `timed`, nothing was computed since the last event."""
        if self.rolling:
            now = self._now() if timed else self._since
            self.events.append(event)
            self._stretches.append((self._since, now))
            self._since = now

    def skip(self) -> None:
        """What was done since the last event is no part of the rank's program."""
        if self.rolling:
            self._since = self._now()

    def seconds(self) -> list[float]:
        """The computing before each event. The device must have finished."""
        return [self._between(*stretch) for stretch in self._stretches]

    def overhead_s(self, untaped_s: float) -> float:
        """What one reading of the clock cost, given how long the same run takes without any."""
        readings = len({id(reading) for stretch in self._stretches for reading in stretch})
        return max(self._between(self._stretches[0][0], self._since) - untaped_s, 0) / readings

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        now = torch.cuda.Event(enable_timing=True, external=True)
        now.record()
        return now

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1e3 if self.on_gpu else end - start)


class StandInMesh(Mesh):
    """The mesh as the rank at `place` sees it."""

    def __init__(self, layout: Layout, place: dict[str, int], device: torch.device) -> None:
        self.place, self.tape = place, Tape(device)
        super().__init__(layout, device.type)

    def _connect(self, axis: str) -> Group:
        rank, size = self.place[axis], self.layout.degrees[axis]
        # Made by hand: `new_group` would need the whole process to be one rank of the large world.
        group, custom = dist.ProcessGroup(dist.HashStore(), rank, size), dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(
            torch.device(self.device_type), custom, FakeProcessGroup._create_internal(rank, size)
        )
        group._set_default_backend(custom)
        return _StandIn(self.traffic, group, axis, self.tape)


class _StandIn(Group):
    def __init__(self, traffic: Traffic, process_group: dist.ProcessGroup, axis: str, tape: Tape) -> None:
        super().__init__(traffic, process_group)
        self.axis, self.tape = axis, tape
        self.started: Counter[str] = Counter()

    def _start(self, kind: str, to: dict[int, int], result: T, issue: Callable[[], Any]) -> Transfer[T]:
        ahead = sorted(((peer - self.rank) % self.size, size) for peer, size in to.items())
        self.tape.note(Start(self.axis, kind, tuple(ahead)))
        self.started[kind] += 1

        def pretend() -> "_Pending | None":
            blocks = issue() is None
            self._fill(kind, result)
            self.tape.skip()
            if not blocks:
                return _Pending(self, kind, issue)
            self.tape.note(Wait(self.axis, kind, 1), timed=False)
            return None

        return super()._start(kind, to, result, pretend)

    def _fill(self, kind: str, result: Any) -> None:
        """Nothing arrives, and what memory happens to hold is not computed on at the speed of real data."""
        if kind == "all_gather":
            for part in result[: self.rank] + result[self.rank + 1 :]:
                part.normal_()
        elif kind in ("all_to_all", "receive"):
            result.normal_()


class _Pending:
    def __init__(self, group: _StandIn, kind: str, issue: Callable[[], Any]) -> None:
        self.group, self.kind, self.number = group, kind, group.started[kind]
        self.issue = issue  # keeps the tensors alive until the wait, as NCCL does

    def wait(self) -> None:
        group = self.group
        group.tape.note(Wait(group.axis, self.kind, group.started[self.kind] - self.number + 1))
