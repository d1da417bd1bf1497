"""This module cuts sequences over the Ulysses and ring ranks, and gathers them. Shards may be uneven."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from parallel.layout import cut
from parallel.mesh import Mesh
from workloads.spec import BadInput

_LENGTHS_KEPT = 100_000


class Shards:
    """Shards cuts and gathers the sequences of one transformer, which messages call `owner`."""

    def __init__(self, owner: str, mesh: Mesh) -> None:
        self.owner, self.mesh = owner, mesh
        self.count = mesh.ring.size * mesh.ulysses.size
        self._holder = mesh.ring.rank * mesh.ulysses.size + mesh.ulysses.rank
        self._known: dict[int, list[list[int]]] = {}
        self._trail = 0

    def start(self, shapes: Hashable) -> None:
        """Begin a forward pass on arguments of these shapes and settings."""
        self._trail = hash(shapes)
        if len(self._known) > _LENGTHS_KEPT:
            self._known.clear()

    def shard(self, x: Tensor, dim: int, name: str) -> Tensor:
        """Return this rank's part of `x` along `dim`."""
        length = x.shape[dim]
        if length < self.count:
            raise BadInput(
                f"each rank needs a token, but there are {self.count} ranks for {length} in "
                f"{self.owner}'s {name}; use fewer ranks or a larger input"
            )
        self._trail = hash((self._trail, length))
        shard = cut(range(length), self.count)[self._holder]
        return x.narrow(dim, shard.start, len(shard)).contiguous()

    def lengths(self, dim: int, *shards: Tensor) -> list[list[int]]:
        """For each of this rank's shards, return the lengths along `dim` of that sequence on all ranks.

        A model may join and slice its shards, so the lengths must be exchanged. They are then cached by
        `_trail`, a hash of the pass's shapes and progress that is equal on all ranks.
        """
        self._trail = hash((self._trail, len(shards)))
        if self._trail not in self._known:
            local = torch.tensor([[x.shape[dim]] for x in shards], device=shards[0].device)
            self._known[self._trail] = self.gather(local, 1, [1] * self.count).tolist()
        return self._known[self._trail]

    def by_ring_rank(self, sizes: Sequence[int]) -> list[Sequence[int]]:
        """Group the shards' sizes by the ring rank that holds them."""
        width = self.mesh.ulysses.size
        return [sizes[start : start + width] for start in range(0, self.count, width)]

    def gather(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Join all ranks' shards of `x`, whose lengths along `dim` are `sizes`."""
        mesh, rows = self.mesh, self.by_ring_rank(sizes)
        for group, parts in [(mesh.ulysses, rows[mesh.ring.rank]), (mesh.ring, [sum(row) for row in rows])]:
            x = torch.cat(group.all_gather(x, parts, dim).wait(), dim)
        return x
