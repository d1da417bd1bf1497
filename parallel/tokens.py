"""This module decides which rank holds which tokens."""

from collections.abc import Hashable
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from parallel.layout import cut
from parallel.mesh import Mesh


class Tokens:
    """Tokens divides a grid of image tokens, and any text that joins their attention, among a mesh's ranks.

    PipeFusion cuts the rows into patches, and patch parallelism into bands. Ulysses and ring cut each patch,
    and the text, into shards. Shards may be uneven, so nothing is padded and no token is seen twice.
    """

    def __init__(self, mesh: Mesh, rows: int, columns: int, text: int, device: torch.device) -> None:
        self.mesh, self.rows, self.columns, self.device = mesh, rows, columns, device
        self.patches = cut(range(rows * columns), mesh.layout.num_patches or 1, columns)
        if mesh.patch.size > 1:
            self.holder = mesh.patch.rank
            self.image_shards = [cut(self.patches[0], mesh.patch.size, columns)]
            self.text_shards = [range(text)] * mesh.patch.size
        else:
            holders = mesh.ring.size * mesh.ulysses.size
            self.holder = mesh.ring.rank * mesh.ulysses.size + mesh.ulysses.rank
            self.image_shards = [cut(patch, holders) for patch in self.patches]
            self.text_shards = cut(range(text), holders)
        self.text = self.text_shards[self.holder]
        self.pieces: dict[int | None, Piece] = {None: Piece(self, None)}
        if len(self.patches) > 1:
            self.pieces |= {patch: Piece(self, patch) for patch in range(len(self.patches))}

    @cached_property
    def without_text(self) -> "Tokens":
        return Tokens(self.mesh, self.rows, self.columns, 0, self.device)

    def sizes(self) -> Hashable:
        """Return this rank's token counts.

        Ranks for which these are equal compute on the same shapes, and send the same numbers of bytes.
        """
        pieces, turn = [*self.pieces.values(), *self.without_text.pieces.values()], self.mesh.ring.rank
        return len(self.text), *(
            (*piece.patch_sizes, *piece.ulysses_sizes, *piece.ring_sizes[turn:], *piece.ring_sizes[:turn])
            for piece in pieces
        )

    def index(self, ranges: list[range]) -> Tensor:
        return torch.cat([torch.arange(r.start, r.stop) for r in ranges]).to(self.device)


class Piece:
    """A Piece is the tokens of one pass: one patch, or all. On a rank, text comes before the image."""

    def __init__(self, tokens: Tokens, patch: int | None) -> None:
        self.mesh = mesh = tokens.mesh
        self.patches = range(len(tokens.patches)) if patch is None else range(patch, patch + 1)
        holders = range(len(tokens.text_shards))
        held = [[tokens.image_shards[p][holder] for p in self.patches] for holder in holders]

        self.image_ids = tokens.index(held[tokens.holder])
        self.patch_sizes = [len(shard) for shard in held[tokens.holder]]
        self.image_sizes = [sum(map(len, shards)) for shards in held]
        sizes = [len(text) + image for text, image in zip(tokens.text_shards, self.image_sizes, strict=True)]
        self.ulysses_sizes = self._by_ring_rank(sizes)[mesh.ring.rank]
        self.ring_sizes = [sum(row) for row in self._by_ring_rank(sizes)]

        # A gather lists tokens holder by holder; with several patches that is not the image's order.
        self._order = tokens.index(list(chain(*held))).argsort() if len(self.patches) > 1 else None
        self.slots = None if patch is None else _slots(tokens, patch)

    def _by_ring_rank(self, sizes: list[int]) -> list[list[int]]:
        width = self.mesh.ulysses.size
        return [sizes[rank * width : (rank + 1) * width] for rank in range(self.mesh.ring.size)]

    def gather(self, x: Tensor) -> Tensor:
        """Gather each rank's [batch, image token, ...] into the whole piece, in the image's order."""
        mesh, rows = self.mesh, self._by_ring_rank(self.image_sizes)
        for group, sizes in [
            (mesh.ulysses, rows[mesh.ring.rank]),
            (mesh.ring, [sum(row) for row in rows]),
            (mesh.patch, self.image_sizes),
        ]:
            if group.size > 1:
                x = torch.cat(group.all_gather(x, sizes, dim=1).wait(), dim=1)
        return x if self._order is None else x.index_select(1, self._order)


def _slots(tokens: Tokens, patch: int) -> Tensor:
    """Return where the text and one patch lie among a rank's tokens after the Ulysses exchange."""
    mesh, slots, start = tokens.mesh, [], 0
    for peer in range(mesh.ulysses.size):
        holder = mesh.ring.rank * mesh.ulysses.size + peer
        parts = [tokens.text_shards[holder], *(shards[holder] for shards in tokens.image_shards)]
        for number, part in enumerate(parts):
            if number in (0, patch + 1):
                slots.append(range(start, start + len(part)))
            start += len(part)
    return tokens.index(slots)
