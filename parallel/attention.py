"""This module combines a layout's strategies into one self-attention call that takes q, k and v."""

import itertools
from functools import cache, partial

from torch import Tensor

from parallel.kernel import Kernel
from parallel.layout import ASYNC
from parallel.masking import Kept, Masked, TextMask, kept_keys
from parallel.patch import Bands
from parallel.pipefusion import PatchCache
from parallel.ring import ring
from parallel.schedule import Pass
from parallel.tokens import Tokens
from parallel.ulysses import ulysses
from parallel.uncompiled import Uncompiled


class Attention:
    """Attention gives each layer a function that computes its self-attention under the layout.

    Set `work` before each pass, and call `forget` after each generation.
    """

    def __init__(
        self, tokens: Tokens, kernel: Kernel, steps: int, exact_steps: int, text_mask: TextMask | None = None
    ) -> None:
        self.tokens, self.mesh, self.kernel = tokens, tokens.mesh, kernel
        self._mask = text_mask or ((True,) * tokens.text_shards[-1].stop,)
        self._kept = cache(partial(kept_keys, tokens))
        self.steps, self.exact_steps = steps, exact_steps
        self.work = Pass(0, None)
        self._layers = itertools.count()
        self._bands: dict[int, Bands] = {}
        self._caches: dict[int, PatchCache] = {}

    def layer(self, with_text: bool = True, first_text: int | None = None) -> Uncompiled:
        """Return the next layer's function.

        A layer may leave out the text, or attend to only its `first_text` tokens.
        """
        tokens, mask = self.tokens if with_text else self.tokens.without_text, self._mask
        if first_text is not None:
            mask = tuple(row[:first_text] + (False,) * len(row[first_text:]) for row in mask)
        kept = self._kept(mask) if with_text and not all(map(all, mask)) else None
        return Uncompiled(partial(self.attend, next(self._layers), tokens, kept))

    def forget(self) -> None:
        """Drop the keys and values that a lossy layout keeps from step to step."""
        self._bands.clear()
        self._caches.clear()

    def kernel_for(self, tokens: Tokens, kept: list[Kept] | None, dense: Kernel) -> Kernel:
        """Return the kernel that attends to only the `kept` keys, once the exchanges have brought them."""
        return Masked(dense.backend, inner=dense, blocks=kept) if kept else dense

    def attend(
        self, layer: int, tokens: Tokens, kept: list[Kept] | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Return a layer's attention for this rank's tokens, over the keys of all ranks."""
        kernel = self.kernel_for(tokens, kept, self.kernel)
        if self.mesh.patch.size > 1:
            return kernel(q, *self._all_bands(layer, tokens, k, v))
        attend = partial(self._attend_own_heads, layer, tokens, kernel)
        sizes = tokens.pieces[self.work.patch].ulysses_sizes
        return ulysses(self.mesh.ulysses, sizes, attend, q, k, v, pack=self.kernel.pack)

    def _attend_own_heads(
        self, layer: int, tokens: Tokens, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        if self.exact_steps < self.steps and self.work.step >= self.exact_steps - 1:
            cached = self._caches.setdefault(layer, PatchCache())
            k, v = cached.update(k, v, tokens.pieces[self.work.patch].slots)
        return ring(self.mesh.ring, tokens.pieces[None].ring_sizes, kernel, q, k, v)

    def _all_bands(self, layer: int, tokens: Tokens, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._bands:
            sizes = tokens.pieces[None].image_sizes
            self._bands[layer] = Bands(self.mesh.patch, sizes, len(tokens.text))
        step = self.work.step
        stale = step >= self.exact_steps
        next_is_stale = self.exact_steps <= step + 1 < self.steps
        for_later = next_is_stale and (not stale or self.mesh.layout.sync_mode == ASYNC)
        return self._bands[layer].update(k, v, stale, for_later)
