"""This module is what `quantize=fp8_attention` adds to `fp8`: both products of self-attention in FP8."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from parallel.kernel import Kernel, Part
from parallel.tokens import Tokens
from workloads.kernels import blockwise, e4m3, lossy_attention


@dataclass(frozen=True, kw_only=True)
class Fp8(Kernel):
    """Fp8 takes q, k and v as they are, or as `for_exchange` packed them, and returns `dtype`."""

    exact: Kernel
    dtype: torch.dtype

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return lossy_attention.attend(q, k, v, self.dtype, fp8=True)[0]

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = lossy_attention.attend(q, k, v, self.dtype, fp8=True)
        if e4m3.is_packed(k):  # every part has had the same mean taken out, which merging cancels
            return out, lse
        mean_score = (q * blockwise.key_mean(k)[:, None]).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
        return out, lse + mean_score

    def merge_all(self, parts: Iterator[Part], dtype: torch.dtype) -> Part:
        return self.exact.merge_all(parts, self.dtype)


def for_exchange(
    tokens: Tokens, padded_text: bool, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Round q, k and v before Ulysses or a ring sends them, so that about half the bytes travel.

    The keys' mean is that of all ranks, without the text if that has padding. PipeFusion keeps keys from
    earlier steps, which had another mean, so there the kernel rounds them.
    """
    mesh, whole = tokens.mesh, tokens.pieces[None]
    if mesh.ulysses.size * mesh.ring.size == 1 or mesh.pipefusion.size > 1:
        return q, k, v
    counted, sizes = (k[:, len(tokens.text) :], whole.image_sizes) if padded_text else (k, whole.ring_sizes)
    total = mesh.ring.all_reduce(mesh.ulysses.all_reduce(counted.sum(1, dtype=torch.float32)))
    mean = total / sum(sizes)
    return lossy_attention.pack(q), lossy_attention.pack(k, mean), lossy_attention.pack(v)
