"""A generation's attention backend: the one asked for, or the fastest on each shape that it meets."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from parallel import torch_internals
from parallel.comm import Traffic
from parallel.kernel import Kernel, Part, usable_backends
from workloads.base import Rank, Unavailable

_LEAD = 1.05  # what a backend must win by, so that near ties do not change the output from run to run


def attention_kernel(asked: str, tuned: bool, size: int, rank: Rank) -> Kernel:
    """The attention kernel for heads of this `size`."""
    return kernel_on(rank.device, rank.dtype, rank.mesh.traffic, asked, tuned, size)


def kernel_on(
    device: torch.device, dtype: torch.dtype, traffic: Traffic, asked: str, tuned: bool, size: int
) -> Kernel:
    """As `attention_kernel`, for a process that is no rank of a sweep."""
    usable = [Kernel(backend) for backend in usable_backends(device, dtype, size)]
    hopper = device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device)[0] == 9
    if hopper and size == 72 and dtype.itemsize == 2:
        usable.append(_Head72("head72", traffic=traffic))
    if not (kernels := [kernel for kernel in usable if asked in ("auto", kernel.backend)]):
        if usable:
            advice = f"these can: {', '.join(kernel.backend for kernel in usable)}"
        elif usable_backends(device, torch.float16, size):
            advice = "no backend can; use dtype=float16"
        else:
            advice = "no backend can"
        raise Unavailable(
            f"workload.attention={asked} cannot run heads of size {size} in {dtype} on this device ({advice})"
        )
    return Tuned(kernels[0].backend, kernels=kernels) if tuned and device.type == "cuda" else kernels[0]


@dataclass(frozen=True)
class Tuned(Kernel):
    """Times `kernels` when it first meets a shape. That waits for the device, so it belongs in a warm-up."""

    kernels: list[Kernel] = field(default_factory=list)
    chosen: dict[tuple[int, ...], Kernel] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "+".join(sorted({kernel.backend for kernel in self.chosen.values()})) or self.backend

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._fastest(q, k, v)(q, k, v)

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._fastest(q, k, v).with_lse(q, k, v)

    def merge_all(self, parts: Iterator[Part], dtype: torch.dtype) -> Part:
        from workloads.kernels.merge import merge_all  # only torch's GPU builds bring Triton

        return merge_all(parts, dtype)

    def pack(self, tensors: Sequence[Tensor], peers: int) -> Tensor:
        from workloads.kernels import pack

        return pack.pack(tensors, peers) if pack.takes(tensors) else super().pack(tensors, peers)

    def _fastest(self, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
        if (shape := (*q.shape, k.shape[1])) not in self.chosen:
            self.chosen[shape] = self._race(q, k, v)
        return self.chosen[shape]

    def _race(self, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
        first, *rivals = self.kernels
        if not rivals:
            return first
        expected = first.with_lse(q, k, v)
        seconds = {first: _seconds(partial(first, q, k, v)) / _LEAD}
        for rival in rivals:
            try:
                for ours, theirs in zip(rival.with_lse(q, k, v), expected, strict=True):
                    if not (error := float((ours - theirs).norm() / theirs.norm())) <= 0.02:  # nor a NaN
                        raise ArithmeticError(f"its output is {error:.1e} from {first.backend}'s")
                seconds[rival] = _seconds(partial(rival, q, k, v))
            except Exception:  # ours is written in a part of Triton that changes between releases
                print(f"The attention backend {rival.backend} is left out:\n{traceback.format_exc()}")
        return min(seconds, key=seconds.__getitem__)


@dataclass(frozen=True)
class _Head72(Kernel):
    traffic: Traffic = field(kw_only=True)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.with_lse(q, k, v)[0]

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from workloads.kernels.head72 import attend

        return attend(q, k, v, alone=not self.traffic.in_flight)


def _seconds(call: Callable[[], object], calls: int = 4) -> float:
    """The device's own time, as in a graph: it is held up until all the calls are queued."""
    call()  # cuDNN builds its kernel at the first call, which would be timed as the device's
    best = math.inf
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch_internals.stall_stream(4_000_000)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        if (best := min(best, start.elapsed_time(end) / 1e3)) > 0.1:  # long enough to trust at once
            break
    return best / calls
