"""This module is patch parallelism (DistriFusion): a rank's band attends to the other bands of a step ago."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel.comm import Group, Transfer
from parallel.packing import moved


class Bands:
    """Bands holds one layer's keys and values for the whole image, of which rank i computes `sizes[i]`
    tokens.

    The first `text` tokens that a rank holds are text. Every rank has all of it, so it is never sent.
    """

    def __init__(self, group: Group, sizes: Sequence[int], text: int) -> None:
        self.group, self.sizes, self.text = group, sizes, text
        self.kept: Transfer[list[Tensor]] | None = None

    def update(self, k: Tensor, v: Tensor, stale: bool, for_later: bool) -> tuple[Tensor, Tensor]:
        """Return the keys and values to attend to. `for_later` says that a later step will read them."""
        local = moved(lambda *kv: torch.stack(kv), k, v)
        text, band = local[:, :, : self.text], local[:, :, self.text :]
        bands = self.kept if stale else self.group.all_gather(band, self.sizes, dim=2)
        assert bands is not None, "a stale step follows a warm-up step"
        parts = [band if rank == self.group.rank else part for rank, part in enumerate(bands.wait())]
        k, v = moved(lambda *all_parts: torch.cat(all_parts, dim=2), text, *parts)
        if for_later:
            # Nothing waits for this gather until the layer's next step.
            self.kept = self.group.all_gather(band, self.sizes, dim=2, overlap=True) if stale else bands
        return k, v
