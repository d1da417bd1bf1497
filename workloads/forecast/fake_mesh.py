"""This module lets one process run as any rank of a layout, with its transfers recorded and not sent."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from parallel.comm import Group, Traffic, Transfer
from parallel.layout import Axis, Layout
from parallel.mesh import Mesh, spanned_by
from parallel.torch_internals import fake_process_group
from workloads.forecast.recorder import Recorder
from workloads.forecast.trace import Start, Wait
from workloads.kernels import e4m3, lossy_attention

T = TypeVar("T")


class FakeMesh(Mesh):
    """A FakeMesh is the mesh of the rank at `place`. Its peers do not exist."""

    def __init__(self, layout: Layout, place: dict[Axis, int], device: torch.device) -> None:
        self.place, self.recorder = place, Recorder(device)
        super().__init__(layout, device.type)

    def _connect(self, axis: Axis) -> Group:
        rank, size, degrees = 0, 1, self.layout.degrees
        for spanned in spanned_by(axis, degrees):
            rank, size = rank * degrees[spanned] + self.place[spanned], size * degrees[spanned]
        group = fake_process_group(rank, size, self.device_type)
        return _FakeGroup(self.traffic, group, axis, self.recorder)


class _FakeGroup(Group):
    def __init__(
        self, traffic: Traffic, process_group: dist.ProcessGroup, axis: Axis, recorder: Recorder
    ) -> None:
        super().__init__(traffic, process_group)
        self.axis, self.recorder = axis, recorder
        self.started: Counter[str] = Counter()

    def _start(self, kind: str, to: dict[int, int], result: T, issue: Callable[[], Any]) -> Transfer[T]:
        bytes_by_offset = sorted(((peer - self.rank) % self.size, size) for peer, size in to.items())
        self.recorder.note(Start(self.axis, kind, tuple(bytes_by_offset)))
        self.started[kind] += 1

        def pretend() -> "_Pending | None":
            is_blocking = issue() is None
            self._fill(kind, result)
            self.recorder.skip()
            if not is_blocking:
                return _Pending(self, kind, issue)
            self.recorder.note(Wait(self.axis, kind, 1), timed=False)
            return None

        return super()._start(kind, to, result, pretend)

    def _fill(self, kind: str, result: Any) -> None:
        """Fill a transfer's result with noise.

        No data arrives, and computing on uninitialised memory does not take as long as computing on real
        data.
        """
        if self.axis == Axis.FSDP:  # as weights, noise would overflow the activations
            shares = result.view(self.size, -1)
            shares[: self.rank] = shares[self.rank + 1 :] = shares[self.rank]
        elif kind == "all_gather":
            for part in result[: self.rank] + result[self.rank + 1 :]:
                part.normal_()
        elif kind in ("all_to_all", "shift") and e4m3.is_packed(result):
            shape = 1, -1, result.shape[-2], e4m3.head_size(result)
            noise = result.new_empty(*result.shape[:-1], shape[-1], dtype=torch.bfloat16).normal_()
            result.copy_(lossy_attention.pack(noise.view(shape)).view(result.shape))
        elif kind in ("all_to_all", "shift", "receive"):
            result.normal_()


class _Pending:
    """A _Pending is the handle of a fake background transfer. It records when the rank waits for it."""

    def __init__(self, group: _FakeGroup, kind: str, issue: Callable[[], Any]) -> None:
        self.group, self.kind, self.number = group, kind, group.started[kind]
        self.issue = issue  # keeps the tensors alive until the wait, as NCCL does

    def wait(self) -> None:
        group = self.group
        group.recorder.note(Wait(group.axis, self.kind, group.started[self.kind] - self.number + 1))
