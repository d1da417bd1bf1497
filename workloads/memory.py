"""This module measures a point's peak memory: torch's allocator on a GPU, and the resident set on a CPU."""

import ctypes
import gc
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


def release() -> None:
    """Free all unreferenced memory, so that an earlier point does not count against the next one."""
    _freeze_imports()
    collect()


def collect() -> None:
    """Free all unreferenced memory. Unlike `release`, it freezes no objects, so it suits a user's process."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Return freed host memory to the system. glibc would keep that of tensors below 32 MiB."""
    with suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _freeze_imports() -> None:
    """Hide the objects that exist before the first point from the collector, to save 0.2 s a collection."""
    gc.freeze()


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int | None:
    """Return the peak memory since `reset_peak`, or None on a system that cannot tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        kilobytes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
        if "VmHWM" in kilobytes:
            Path("/proc/self/clear_refs").write_text("5")  # fails if `reset_peak` had no effect
            # Leave out the pages of libraries, which stay mapped once any point has used them.
            return (int(kilobytes["VmHWM"]) - int(kilobytes.get("RssFile", 0))) * 1024
    return None


def with_growth(device: torch.device, work: Callable[[], T]) -> tuple[T, int]:
    """Return the result of `work`, and the most GPU memory that it added at any time. On a CPU that is 0."""
    if device.type != "cuda":
        return work(), 0
    before = torch.cuda.memory_allocated(device)
    reset_peak(device)
    result = work()
    return result, torch.cuda.max_memory_allocated(device) - before


def device_bytes(device: torch.device) -> int | None:
    """Return the GPU memory in use, including torch's cache, the CUDA context, NCCL and other processes."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return total - free
