"""This module provides pinned host memory for weights, in which the ranks of a node share a single copy."""

import fcntl
import mmap
import os
import uuid
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from results import units
from workloads.runtime.processes import free_host_bytes
from workloads.spec import BadInput

Exchange = Callable[[Any], list[Any]]  # gives every rank the values of all ranks


class Region:
    """A Region is a tensor in host memory that can be pinned.

    torch's allocator of pinned memory would round its size up to a power of two, and never give it back.
    """

    def __init__(self, pages: mmap.mmap, like: Tensor) -> None:
        pages.madvise(mmap.MADV_DONTFORK)  # a fork would copy every pinned page
        self.tensor = torch.frombuffer(pages, dtype=like.dtype, count=like.numel())
        self._is_pinned = False

    def pin(self) -> None:
        """Lock the pages, so that a GPU can read them while the host goes on."""
        if self._is_pinned:
            return
        runtime = torch.cuda.cudart()
        error = runtime.cudaHostRegister(self.tensor.data_ptr(), self.tensor.nbytes, 0)
        if error != runtime.cudaError.success:
            raise BadInput(
                f"offload cannot pin more host memory ({runtime.cudaGetErrorString(error)}); "
                "lower offload, or give the job more memory"
            )
        self._is_pinned = True
        weakref.finalize(self, _unpin, self.tensor).atexit = False


def _unpin(tensor: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class HostMemory:
    """HostMemory stores a rank's weights. All ranks must build theirs at the same time.

    Ranks that have the same `part` of the model, and that can see each other's processes, use one file in
    memory. The file has no name, so /dev/shm does not limit it, and it cannot outlive the ranks. Raise
    `BadInput` unless at least `least` bytes are free.
    """

    def __init__(self, exchange: Exchange, part: Hashable, least: int) -> None:
        name = f"shardsweep-{uuid.uuid4()}"
        with os.fdopen(os.memfd_create(name), "rb") as offered:
            offers = exchange((part, name, Path(f"/proc/{os.getpid()}/fd/{offered.fileno()}")))
            _require_free(least)  # by now, every rank has let go of an earlier point's weights
            alike = [(name, path) for other, name, path in offers if other == part]
            self._file = _first_visible(alike) if len(alike) > 1 else None
            exchange(None)  # an offer must stay open until the others have taken it
        self._end = 0

    @classmethod
    def unshared(cls) -> "HostMemory":
        """Return host memory for weights that only this rank loads."""
        return cls(lambda value: [value], None, 0)

    def store(self, flat: Tensor) -> Region:
        """Return a copy of a flat tensor in host memory. Ranks that share must store in the same order."""
        shared = self._store_shared(self._file, flat) if self._file else None
        if shared:
            return shared
        _require_free(flat.nbytes)
        pages = mmap.mmap(-1, flat.nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # large pages are quicker to fill and to pin, but a kernel may lack them
            pages.madvise(mmap.MADV_HUGEPAGE)
        region = _region(pages, flat)
        region.tensor.copy_(flat)
        return region

    def _store_shared(self, file: BinaryIO, flat: Tensor) -> Region | None:
        """Write the tensor if no other rank has yet. Return None if another rank has written other values."""
        start = self._end
        self._end += flat.nbytes + -flat.nbytes % mmap.ALLOCATIONGRANULARITY
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            is_first = os.fstat(file.fileno()).st_size < self._end
            if is_first:
                _require_free(flat.nbytes)
                os.posix_fallocate(file.fileno(), start, self._end - start)
            region = _region(mmap.mmap(file.fileno(), flat.nbytes, offset=start), flat)
            if is_first:
                region.tensor.copy_(flat)
                return region
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
        return region if region.tensor.to(flat.device).equal(flat) else None


def _region(pages: mmap.mmap, like: Tensor) -> Region:
    region = Region(pages, like)
    if like.is_cuda:
        region.pin()  # now and not at its first use, as the copy from the GPU is then faster too
    return region


def _first_visible(offers: list[tuple[str, Path]]) -> BinaryIO | None:
    """Open the first of the offered files that is on this node. Its random name tells it from any other."""
    for name, path in offers:
        with suppress(OSError):
            if name in str(path.readlink()):
                return path.open("r+b", buffering=0)
    return None


def _require_free(needed: int) -> None:
    free = free_host_bytes()
    if needed > free:
        raise BadInput(
            f"offload needs {units.size(needed)} more of host memory, but only {units.size(free)} is free; "
            "give the job more memory, lower offload, or use FP8"
        )
