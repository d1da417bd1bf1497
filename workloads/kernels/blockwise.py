"""This module computes attention block by block: in FP8, over chosen blocks of keys only, or both.

It defines the arithmetic in plain torch, which any device can run, but it computes every score and so saves
no time. `blockwise_gpu` does the same quickly, and `lossy_attention` chooses between the two.

In FP8, q, k and v have a scale for each block of tokens of each head. A softmax weight is rounded as its
logarithm: eight times the score's base-2 exponent, to the nearest whole number, is taken as the weight's FP8
code. That needs no exponential. The code's straight line between powers of two is up to 6% above the curve,
but the softmax's division cancels the mean of that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.kernel import Part
from workloads.kernels import e4m3

BLOCK = 128  # tokens that share a scale, and that a GPU kernel takes at once
TOP_CODE = 120  # is given to a query's largest weight in each block of keys. As FP8 it reads 256
MOST_FALL = 24  # in powers of two. A block's weights are scaled up by no more, so that the sums stay finite
_SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class Selection:
    """A Selection puts the queries and the keys in order, and says which of their blocks meet."""

    queries: Tensor  # the index of every query
    keys: Tensor  # the indices of the keys that may be attended to
    block_size: int
    # From the sums of each block's queries and keys, as [batch, head, block, size], to a mask of the pairs.
    choose: Callable[[Tensor, Tensor], Tensor]


def key_mean(k: Tensor) -> Tensor:
    return k.mean(1, dtype=torch.float32)


def in_blocks(x: Tensor, size: int) -> Tensor:
    """Cut [batch, head, token, ...] into [batch, head, block, token, ...], with zeros after the last."""
    padding = *[0, 0] * (x.ndim - 3), 0, -x.shape[2] % size
    return F.pad(x, padding).unflatten(2, (-1, size))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mean: Tensor | None,
    dtype: torch.dtype,
    fp8: bool,
    selection: Selection | None,
) -> Part:
    """Return the output in `dtype` and the log-sum-exp, with `mean` taken out of the keys."""
    q, k, v = (e4m3.unpack(x).transpose(1, 2) for x in (q, k, v))
    if mean is not None:
        k = k - mean[:, :, None]
    if selection:
        q, k, v = q[:, :, selection.queries], k[:, :, selection.keys], v[:, :, selection.keys]
    if fp8:
        q, k, v = map(_rounded_by_block, (q, k, v))
    if selection:
        size = selection.block_size
        chosen = selection.choose(in_blocks(q, size).sum(3), in_blocks(k, size).sum(3))
        key_blocks = torch.arange(k.shape[2], device=k.device) // size

    out, lse = torch.empty_like(q), q.new_empty(*q.shape[:3], 1)
    rows_at_once = max(_SCORES_AT_ONCE[k.device.type] // k.shape[:3].numel(), 1)
    for rows in torch.arange(q.shape[2], device=q.device).split(rows_at_once):
        scores = q[:, :, rows] @ k.mT * q.shape[-1] ** -0.5
        if selection:
            scores = scores.where(chosen[:, :, rows // size][..., key_blocks], -torch.inf)
        largest = scores.amax(-1, keepdim=True)
        weights = _rounded_weights(scores - largest) if fp8 else (scores - largest).exp()
        total = weights.sum(-1, keepdim=True)
        places = selection.queries[rows] if selection else rows
        out[:, :, places], lse[:, :, places] = weights @ v / total, largest + total.log()
    return out.transpose(1, 2).to(dtype), lse.transpose(1, 2)


def _rounded_by_block(x: Tensor) -> Tensor:
    values, scale = e4m3.rounded(in_blocks(x, BLOCK).flatten(3))
    return (values.float() * scale).view(*x.shape[:2], -1, x.shape[3])[:, :, : x.shape[2]]


def _rounded_weights(scores: Tensor) -> Tensor:
    """Return the exponentials of scores that are at most 0, as FP8 holds them for each block of keys."""
    keys = scores.shape[-1]
    exponents = F.pad(scores * 1.4426950408889634, (0, -keys % BLOCK), value=-torch.inf)
    exponents = exponents.unflatten(-1, (-1, BLOCK))
    reference = exponents.amax(-1, keepdim=True).clamp(min=-MOST_FALL)
    codes = (8 * (exponents - reference) + TOP_CODE).round().clamp(min=0).to(torch.uint8)
    weights = codes.view(e4m3.FORMAT).float() / 256 * reference.exp2()
    return weights.flatten(-2)[..., :keys]
