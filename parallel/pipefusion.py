"""This module is PipeFusion: stages of blocks work on different patches at once.

A patch attends to the keys and values of the other patches as the stage last computed them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from parallel.comm import Group, Transfer
from parallel.schedule import Pass


def stages_by_size(sizes: Sequence[int], stages: int) -> list[range]:
    """Give each stage consecutive blocks, at least one, so that their `sizes` add up nearly equally."""
    before, edges = [0, *accumulate(sizes)], [0]
    for left in range(stages, 1, -1):
        goal = before[edges[-1]] + (before[-1] - before[edges[-1]]) / left
        distances = {edge: abs(before[edge] - goal) for edge in range(edges[-1] + 1, len(sizes) - left + 2)}
        edges.append(min(distances, key=distances.__getitem__))
    return [range(start, stop) for start, stop in pairwise([*edges, len(sizes)])]


class PatchCache:
    """A PatchCache keeps one layer's keys and values, as they are after the Ulysses exchange."""

    def __init__(self) -> None:
        self.kept: tuple[Tensor, Tensor] | None = None

    def update(self, k: Tensor, v: Tensor, slots: Tensor | None) -> tuple[Tensor, Tensor]:
        """Overwrite `slots`, or everything, and return all that is kept."""
        if slots is None:
            self.kept = None  # freed before its successor is made
            dense = torch.contiguous_format
            self.kept = k.clone(memory_format=dense), v.clone(memory_format=dense)
        else:
            assert self.kept is not None, "a pipelined step follows a warm-up step"
            for kept, fresh in zip(self.kept, (k, v), strict=True):
                kept.index_copy_(1, slots, fresh)
        return self.kept


class Pipe:
    """A Pipe carries a stage's transfers for one generation, from the stage before it and to the stage after.

    Each patch reuses one buffer each way. Inside a CUDA graph, a buffer that NCCL has sent or received is
    never recycled, so fresh ones would pile up.
    """

    def __init__(self, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        self.group, self.dtype, self.device = group, dtype, device
        self._inbox: dict[int | None, Tensor] = {}
        self._outbox: dict[int | None, Transfer[Tensor]] = {}
        self._arriving: dict[Pass, Transfer[Tensor]] = {}

    def expect(self, work: Pass, shape: Sequence[int]) -> None:
        if work.patch not in self._inbox:
            self._inbox[work.patch] = torch.empty(*shape, dtype=self.dtype, device=self.device)
        source = (self.group.rank - 1) % self.group.size
        self._arriving[work] = self.group.receive(self._inbox[work.patch], source)

    def expects(self, work: Pass) -> bool:
        return work in self._arriving

    def take(self, work: Pass) -> Tensor:
        """Wait for what was sent for `work`. It is overwritten when the same patch is next expected."""
        return self._arriving.pop(work).wait()

    def send(self, work: Pass, x: Tensor) -> None:
        earlier = self._outbox.get(work.patch)
        buffer = earlier.wait() if earlier else torch.empty(x.shape, dtype=self.dtype, device=self.device)
        self._outbox[work.patch] = self.group.send(buffer.copy_(x), self.group.next)
