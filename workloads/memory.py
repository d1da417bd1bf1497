"""Peak memory of one point: torch's allocator on a GPU, the resident set on a CPU."""

import ctypes
import gc
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


def release() -> None:
    """Give back whatever nothing refers to, so that an earlier point does not count against this one."""
    _set_imports_aside()
    collect()


def collect() -> None:
    """As `release`, but what is alive now can still be collected later, as a user's process needs."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _set_imports_aside() -> None:
    """What is alive before the first point stays so. Not walking it saves 0.2 s of every collection."""
    gc.freeze()


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int | None:
    """The peak since `reset_peak`; None on a system that cannot tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        kilobytes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
        if "VmHWM" in kilobytes:
            Path("/proc/self/clear_refs").write_text("5")  # a peak that cannot be reset is not this point's
            # Less the pages of libraries, which stay mapped once any point has used them.
            return (int(kilobytes["VmHWM"]) - int(kilobytes.get("RssFile", 0))) * 1024
    return None


def device_bytes(device: torch.device) -> int | None:
    """All that is in use on a GPU: torch's cache, the CUDA context, NCCL's buffers and other processes."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return total - free
