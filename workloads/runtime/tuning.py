"""This module speeds up a workload: it compiles blocks, and captures a whole run as a CUDA graph."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

from parallel import torch_internals
from parallel.comm import Traffic
from workloads import memory

T = TypeVar("T")

# Inductor normalises a row wider than 1,024 in two passes. With this option it also tries a single pass.
WIDE_NORMS = {"triton.multi_kernel": 1}

# Each shape compiles once more, a forecast meets hundreds, and past its limits dynamo would give up.
_RECOMPILES = 4096
# torch 2.11 fails to look up its choice for `WIDE_NORMS` in code that it loaded from its cache.
_NO_CHOICE_CACHE = "TORCHINDUCTOR_DISABLE_MULTI_KERNEL_CACHE"


def compiled(function: Callable[..., T], options: dict[str, Any] | None = None) -> Callable[..., T]:
    """Compile a block.

    Blocks of one class share their compiled code, so a model compiles in the time of one block.
    """
    torch_internals.set_recompile_limit(_RECOMPILES)
    os.environ[_NO_CHOICE_CACHE] = "1"
    return compiled_as_guest(function, options)


def compiled_as_guest(function: Callable[..., T], options: dict[str, Any] | None = None) -> Callable[..., T]:
    """Compile a block without changing the process's settings. Call the result in `compiler_settings`."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Apply, for the length of the block, the process-wide settings that `compiled` sets permanently."""
    before = os.environ.get(_NO_CHOICE_CACHE)
    os.environ[_NO_CHOICE_CACHE] = "1"
    try:
        with torch_internals.recompile_limit(_RECOMPILES):
            yield
    finally:
        if before is None:
            del os.environ[_NO_CHOICE_CACHE]
        else:
            os.environ[_NO_CHOICE_CACHE] = before


class Graphed(Generic[T]):
    """A Graphed captures `run` and its collectives as a CUDA graph, and replays it without launch overhead.

    `run` must read only tensors that outlive this object, and never wait for the device. Graphs may share a
    `pool` of memory, if each one's result is read before another runs.
    """

    def __init__(self, run: Callable[[], T], traffic: Traffic, pool: Any = None) -> None:
        self._run, self._traffic, self._pool = run, traffic, pool
        self._graph: torch.cuda.CUDAGraph | None = None
        self.peak_bytes = 0

    def __call__(self) -> T:
        if self._graph is None:
            self._graph = self._capture()
        self._graph.replay()
        self._traffic.sent_bytes += self._sent_bytes
        return self._result

    def _capture(self) -> torch.cuda.CUDAGraph:
        traffic, graph, stream = self._traffic, torch.cuda.CUDAGraph(), torch.cuda.Stream()
        before = traffic.sent_bytes
        torch.cuda.synchronize()
        # Compiling, autotuning and connecting to peers cannot be captured, so a plain run goes first.
        with torch.cuda.stream(stream):
            self._run()
            traffic.drain()
        torch.cuda.synchronize()
        # Give the graph a cuBLAS workspace in its pool. torch.compile could free a shared one while in use.
        torch_internals.free_cublas_workspaces()
        memory.collect()
        torch.cuda.reset_peak_memory_stats()
        traffic.sent_bytes = before
        # NCCL's watchdog thread makes CUDA calls of its own, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, stream=stream, capture_error_mode="thread_local"):
            self._result = self._run()
            traffic.drain()
        self.peak_bytes = torch.cuda.max_memory_allocated()
        torch_internals.free_cublas_workspaces()
        self._sent_bytes = traffic.sent_bytes - before
        traffic.sent_bytes = before
        return graph
