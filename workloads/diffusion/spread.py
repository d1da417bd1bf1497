"""This module spreads a VAE's decoding over the ranks, one tile at a time.

diffusers' `decode` still cuts the tiles and blends them, but it runs twice. The first time, a fake decoder
records the tiles that it is given. The ranks decode those, and the second time a fake decoder returns their
pixels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.comm import Group
from parallel.mesh import Mesh
from workloads.diffusion.tiles import why_not_spread

T = TypeVar("T")


@dataclass(frozen=True)
class _Call:
    """A _Call holds the arguments of one call of the decoder."""

    latent: Tensor
    options: dict[str, Any]

    def continues(self, last: "_Call") -> bool:
        """Return whether this call decodes a later frame of the same tile, which shares its frame cache."""
        cache = self.options.get("feat_cache")
        return cache is not None and cache is last.options.get("feat_cache")


_Tile = list[_Call]


def refusal(vae: Any) -> str | None:
    """Return why this VAE cannot be spread, or None if it can."""
    return why_not_spread(*(kind.__name__ for kind in type(vae).__mro__))


def spread(vae: Any, mesh: Mesh) -> "SpreadDecode":
    """Make `vae.decode` share its tiles, and the samples of a batch, among all of the mesh's ranks.

    Every rank must then call it with the same latent, and each gets the whole result.
    """
    decode = SpreadDecode(vae, mesh)
    vae.decode = decode
    return decode


class SpreadDecode:
    """A SpreadDecode replaces one VAE's `decode`."""

    def __init__(self, vae: Any, mesh: Mesh) -> None:
        if reason := refusal(vae):
            raise ValueError(reason)
        vae.enable_slicing()  # each sample is then tiled separately
        update_wrapper(self, vae.decode, updated=())
        self._vae, self._decode = vae, vae.decode
        self._group = Group(mesh.traffic, mesh.everyone() if mesh.layout.degrees else None)
        self.tiles = 0  # in the last call, over all its samples

    @torch.no_grad()
    def __call__(self, *args: Any, **options: Any) -> Any:
        tiles = self._cut(args, options)
        self.tiles = len(tiles)
        if self._group.size == 1 or len(tiles) == 1:
            return self._decode(*args, **options)

        owners = assign([sum(call.latent.numel() for call in tile) for tile in tiles], self._group.size)
        # The rank that made each call's pixels, in the order of the calls.
        sources = iter([owner for tile, owner in zip(tiles, owners, strict=True) for _ in tile])
        device = tiles[0][0].latent.device
        local = []
        for tile, owner in zip(tiles, owners, strict=True):
            if owner == self._group.rank:
                local += [self._vae.decoder(call.latent, **call.options) for call in tile]
            tile.clear()  # frees its cache of frames
        made = [iter(pixels) for pixels in self._exchange(local, device)]
        with _replaced(self._vae.decoder, lambda *_, **__: next(made[next(sources)])):
            return self._decode(*args, **options)

    def _cut(self, args: tuple[Any, ...], options: dict[str, Any]) -> list[_Tile]:
        """Return the calls of the decoder that `decode` would make, grouped by tile."""
        tiles: list[_Tile] = []
        channels = self._vae.config.get("out_channels", 3)

        def note(latent: Tensor, **options: Any) -> Tensor:
            call = _Call(latent, options)
            if not (tiles and call.continues(tiles[-1][-1])):
                tiles.append([])
            tiles[-1].append(call)
            return latent.new_zeros(len(latent), channels, *latent.shape[2:-2], 1, 1)  # quick to blend

        with _replaced(self._vae.decoder, note):
            self._decode(*args, **options)
        return tiles

    def _exchange(self, local: list[Tensor], device: torch.device) -> list[list[Tensor]]:
        """Return every rank's tensors.

        They differ in shape and number, and only rank 0 is sure to have any.
        """
        described = self._gather([(part.shape, part.dtype) for part in local])
        sizes = [[shape.numel() for shape, _ in parts] for parts in described]
        _, dtype = described[0][0]
        nothing = torch.empty(0, dtype=dtype, device=device)
        flat = torch.cat([nothing, *(part.flatten() for part in local)])
        gathered = self._group.all_gather(flat, list(map(sum, sizes))).wait()
        by_rank = []
        for whole, lengths, parts in zip(gathered, sizes, described, strict=True):
            pieces = zip(whole.split(lengths), parts, strict=True)
            by_rank.append([piece.view(shape) for piece, (shape, _) in pieces])
        return by_rank

    def _gather(self, thing: T) -> list[T]:
        things: list[Any] = [None] * self._group.size
        dist.all_gather_object(things, thing, self._group.process_group)
        return things


def assign(sizes: list[int], ranks: int) -> list[int]:
    """Return a rank for each tile. The largest tiles go first, each to the rank that has the least so far."""
    loads, owners = [0] * ranks, [0] * len(sizes)
    for tile in sorted(range(len(sizes)), key=lambda tile: -sizes[tile]):
        owners[tile] = loads.index(min(loads))
        loads[owners[tile]] += sizes[tile]
    return owners


@contextmanager
def _replaced(decoder: Any, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the decoder's `forward` for the block.

    The module stays, so offloading still moves its weights.
    """
    original = decoder.forward
    decoder.forward = forward
    try:
        yield
    finally:
        decoder.forward = original
