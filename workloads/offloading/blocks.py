"""This module keeps blocks in host memory, and copies each to the GPU while the blocks before it run."""

from collections.abc import Container, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from parallel.comm import Traffic, Transfer
from parallel.fetching import Source
from parallel.mesh import Mesh
from workloads.memory import trim_heap
from workloads.offloading import keys
from workloads.offloading.host import Exchange, HostMemory
from workloads.runtime.processes import private_bytes


class Offload:
    """An Offload moves a `share` of the blocks of a pipeline's transformers to host memory.

    If there are several transformers, the other blocks are on the device only while their transformer has its
    turn. All ranks must build it together, before the blocks are prepared. `transformers` lists each one's
    blocks, and a weight will take `item_bytes`.
    """

    def __init__(
        self,
        share: float,
        transformers: Sequence[Sequence[nn.Module]],
        item_bytes: int,
        mesh: Mesh,
        exchange: Exchange,
    ) -> None:
        self._share, self._transformers = share, len(transformers)
        moving = nn.ModuleList(blocks[index] for blocks in transformers for index in self._on_host(blocks))
        weights = list(moving.parameters())
        needed = item_bytes * sum(map(Tensor.numel, weights)) // (mesh.tensor.size * mesh.pipefusion.size)
        if weights and weights[0].is_cpu:  # they may be in this process's memory, and then only move
            needed -= private_bytes()
        self.memory = HostMemory(exchange, (mesh.tensor.rank, mesh.pipefusion.rank), needed)
        self.copies = Traffic()
        self._staying: list[_Offloaded] = []
        self._turn: int | None = None

    def _on_host(self, blocks: Sequence[nn.Module]) -> set[int]:
        return keys.on_host(self._share, len(blocks), self._transformers)

    def take(self, blocks: Sequence[nn.Module], index: int, shared: Container[nn.Module]) -> None:
        """Move one of a transformer's blocks to the host, if it belongs there."""
        if index not in self._on_host(blocks):
            return
        stays = index not in keys.streamed(self._share, len(blocks))
        source = _Offloaded(blocks[index], shared, self, id(blocks[0]), stays)
        if stays:
            self._staying.append(source)
        trim_heap()  # the host would otherwise need room for the block twice

    def give_turn(self, transformer: int) -> None:
        """Free the device memory of the last transformer, unless it is this one."""
        if transformer != self._turn:
            self._turn = transformer
            for source in self._staying:
                source.kept = None


class _Offloaded(Source):
    """An _Offloaded is the host's copy of a block's matrices."""

    place: Tensor  # it is empty, and follows the block when that is moved or cast

    def __init__(
        self, block: nn.Module, shared: Container[nn.Module], offload: Offload, transformer: int, stays: bool
    ) -> None:
        self._offload, self._transformer, self.stays = offload, transformer, stays
        super().__init__(block, shared)

    def store(self, whole: Tensor) -> None:
        self._region = self._offload.memory.store(whole)
        self.register_buffer("place", whole.new_empty(0), persistent=False)

    def fetch(self) -> Transfer[Tensor]:
        host, copies = self._region.tensor, self._offload.copies
        copies.drain()  # an error may have left a copy under way, whose memory was not to be reused
        self._offload.give_turn(self._transformer)
        whole = self.place.new_empty(len(host))
        if not whole.is_cuda:
            return Transfer(copies, None, whole.copy_(host))
        self._region.pin()
        stream = _copy_stream(whole.device)
        stream.wait_stream(torch.cuda.current_stream())  # earlier kernels may still use this memory
        with torch.cuda.stream(stream):
            whole.copy_(host, non_blocking=True)
        return Transfer(copies, stream.record_event(), whole)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
