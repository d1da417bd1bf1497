"""This module chooses the attention backend: the one asked for, or the fastest on each shape."""

import importlib.util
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

_LEAD = 1.03  # what a backend must win by, so that near ties seldom change the output from run to run
_MOST_ERROR = 0.02  # between two backends' outputs


def attention_kernel(asked: str, tuned: bool, size: int, rank: Rank) -> Kernel:
    """Return the attention kernel for heads of this `size` on a sweep's rank."""
    return kernel_on(rank.device, rank.dtype, rank.mesh.traffic, asked, tuned, size)


def kernel_on(
    device: torch.device, dtype: torch.dtype, traffic: Traffic, asked: str, tuned: bool, size: int
) -> Kernel:
    """Return the attention kernel for heads of this `size`, in any process."""
    usable = [Kernel(backend) for backend in usable_backends(device, dtype, size)]
    if is_hopper(device) and dtype.itemsize == 2:
        usable += _hopper_kernels(size, traffic)
    kernels = [kernel for kernel in usable if asked in ("auto", kernel.backend)]
    if not kernels:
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


def is_hopper(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and torch.cuda.get_device_capability(device)[0] == 9


def _hopper_kernels(size: int, traffic: Traffic) -> Iterator[Kernel]:
    if size == 72:
        yield _Head72("head72", traffic=traffic)
    if size == 128:
        yield _Head128("head128", traffic=traffic)
    if size % 8 == 0 and size <= 256 and importlib.util.find_spec("flash_attn_interface"):
        yield _Flash3("flash3", traffic=traffic)


@dataclass(frozen=True)
class Tuned(Kernel):
    """Tuned times its `kernels` when it first meets a shape. That waits for the device, so warm it up."""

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
        shape = *q.shape, k.shape[1]
        if shape not in self.chosen:
            self.chosen[shape] = self._race(q, k, v)
        return self.chosen[shape]

    def _race(self, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
        best, *rivals = self.kernels
        if not rivals:
            return best
        expected = best.with_lse(q, k, v)
        best_seconds = _seconds(partial(best, q, k, v))
        for rival in rivals:
            try:
                _require_close(rival.with_lse(q, k, v), expected, self.backend)
                seconds = _seconds(partial(rival, q, k, v))
            except Exception:  # ours are written in a part of Triton that changes between releases
                print(f"The attention backend {rival.backend} is left out:\n{traceback.format_exc()}")
                continue
            if seconds * _LEAD < best_seconds:
                best, best_seconds = rival, seconds
        return best


def _require_close(result: Part, expected: Part, backend: str) -> None:
    for ours, theirs in zip(result, expected, strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= _MOST_ERROR:  # written so that a NaN fails
            raise ArithmeticError(f"its output is {error:.1e} from {backend}'s")


@dataclass(frozen=True)
class _ForwardOnly(Kernel):
    """This is a kernel from outside torch. It always returns the log-sum-exp, and has no backward pass."""

    traffic: Traffic = field(kw_only=True)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.with_lse(q, k, v)[0]


class _Head72(_ForwardOnly):
    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from workloads.kernels.head72 import attend

        return attend(q, k, v, alone=not self.traffic.in_flight)


class _Head128(_ForwardOnly):
    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from workloads.kernels.head128.launch import attend
        from workloads.kernels.operands import Work

        work = Work.like(q, k.shape[1], q.dtype)
        attend([x.flatten(2) for x in (q, k, v)], work, alone=not self.traffic.in_flight)
        return work.out, work.lse


class _Flash3(_ForwardOnly):
    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flash_attn_interface import flash_attn_func

        out, lse = flash_attn_func(q, k, v, return_attn_probs=True)
        return out, lse.mT.unsqueeze(-1)


def _seconds(call: Callable[[], object], calls: int = 4) -> float:
    """Return the device's time for a call, as in a graph: the device is held up until all are queued."""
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
        best = min(best, start.elapsed_time(end) / 1e3)
        if best > 0.1:  # long enough to trust at once
            break
    return best / calls
