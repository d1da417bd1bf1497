"""Sequences that a model's plan cuts over the Ulysses and ring ranks. They may be uneven."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from parallel.layout import cut
from parallel.mesh import Mesh
from workloads.deploy.peers import Peers
from workloads.spec import BadInput

_LENGTHS_KEPT = 100_000


class Shards:
    """Cuts and gathers for one transformer, which is named `owner` in messages."""

    def __init__(self, owner: str, mesh: Mesh, peers: Peers) -> None:
        self.owner, self.mesh, self._peers = owner, mesh, peers
        self.count = mesh.ring.size * mesh.ulysses.size
        self._holder = mesh.ring.rank * mesh.ulysses.size + mesh.ulysses.rank
        self._known: dict[int, list[tuple[int, ...]]] = {}
        self._trail = 0

    def start(self, shapes: Hashable) -> None:
        """Begin a forward pass on arguments of these shapes and settings."""
        self._trail = hash(shapes)
        if len(self._known) > _LENGTHS_KEPT:
            self._known.clear()

    def own(self, x: Tensor, dim: int, name: str) -> Tensor:
        if (length := x.shape[dim]) < self.count:
            raise BadInput(f"a rank needs a token: {self.count} ranks for {length} in {self.owner}'s {name}")
        self._trail = hash((self._trail, length))
        shard = cut(range(length), self.count)[self._holder]
        return x.narrow(dim, shard.start, len(shard)).contiguous()

    def lengths(self, *own: int) -> list[tuple[int, ...]]:
        """For each of this rank's lengths, every shard's.

        A model may join and slice its shards, so the ranks must be asked. They are asked once for each
        place in a pass and set of whole shapes, which all ranks know alike.
        """
        self._trail = hash((self._trail, len(own)))
        if self._trail not in self._known:
            by_holder = dict(self._peers.exchange(f"inside {self.owner}", (self._holder, own)))
            self._known[self._trail] = list(zip(*(by_holder[n] for n in range(self.count)), strict=True))
        return self._known[self._trail]

    def by_ring_rank(self, sizes: Sequence[int]) -> list[Sequence[int]]:
        width = self.mesh.ulysses.size
        return [sizes[start : start + width] for start in range(0, self.count, width)]

    def gather(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        mesh, rows = self.mesh, self.by_ring_rank(sizes)
        for group, parts in [(mesh.ulysses, rows[mesh.ring.rank]), (mesh.ring, [sum(row) for row in rows])]:
            x = torch.cat(group.all_gather(x, parts, dim).wait(), dim)
        return x
