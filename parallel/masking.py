"""This module drops each sample's padded keys of joint text, so that no kernel needs a mask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import TypeVar

import torch
from torch import Tensor

from parallel.kernel import Kernel, Part
from parallel.tokens import Tokens

T = TypeVar("T")
TextMask = tuple[tuple[bool, ...], ...]  # for each sample of a rank's batch, the text tokens that are keys
Kept = list[tuple[slice, list[slice]]]  # runs of samples, each with the ranges of keys that it attends to


@dataclass(frozen=True, kw_only=True)
class Masked(Kernel):
    """Masked calls `inner` once for each run of neighbouring samples that have the same mask."""

    inner: Kernel
    blocks: Sequence[Kept]  # one for each rank of the ring
    source: int = 0

    def for_block(self, source: int) -> Kernel:
        return replace(self, source=source)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._by_run(lambda *qkv: (self.inner(*qkv),), q, k, v)[0]

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._by_run(self.inner.with_lse, q, k, v)
        return out, lse

    def merge_all(self, parts: Iterator[Part], dtype: torch.dtype) -> Part:
        return self.inner.merge_all(parts, dtype)

    def pack(self, tensors: Sequence[Tensor], peers: int) -> Tensor:
        return self.inner.pack(tensors, peers)

    def _by_run(self, attend: Callable[..., Sequence[Tensor]], q: Tensor, *kv: Tensor) -> list[Tensor]:
        results = [
            attend(q[samples], *(_joined([x[samples, keys] for keys in ranges], 1) for x in kv))
            for samples, ranges in self.blocks[self.source]
        ]
        return [_joined(parts, 0) for parts in zip(*results, strict=True)]


def as_text_mask(mask: Tensor | None) -> TextMask | None:
    return None if mask is None else tuple(map(tuple, mask.bool().tolist()))


def kept_keys(tokens: Tokens, mask: TextMask) -> list[Kept]:
    """Return the unmasked keys of each block that attention meets after the Ulysses or patch exchange."""
    mesh, images = tokens.mesh, tokens.pieces[None].image_sizes
    if mesh.patch.size > 1:
        return [_kept(mask, [(tokens.text, sum(images))])]
    held, width = list(zip(tokens.text_shards, images, strict=True)), mesh.ulysses.size
    return [_kept(mask, held[start : start + width]) for start in range(0, len(held), width)]


def _kept(mask: TextMask, parts: list[tuple[range, int]]) -> Kept:
    """Return the unmasked keys of a block whose `parts` are each some text and a number of image tokens."""
    kept = []
    for row, samples in _runs(mask):
        flags = chain.from_iterable((*row[text.start : text.stop], *[True] * image) for text, image in parts)
        ranges = [keys for is_key, keys in _runs(flags) if is_key]
        kept.append((samples if len(set(mask)) > 1 else slice(None), ranges))
    return kept


def _runs(values: Iterable[T]) -> list[tuple[T, slice]]:
    """Return each run of equal values, with its slice."""
    runs, start = [], 0
    for value, run in groupby(values):
        stop = start + len(list(run))
        runs.append((value, slice(start, stop)))
        start = stop
    return runs


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
