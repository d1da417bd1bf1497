"""This module norms and rotates queries and keys in one pass, where the compiler would take several."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor


def norm_and_rotate(
    streams: list[Tensor], gains: list[Tensor], cos: Tensor, sin: Tensor, eps: float
) -> Tensor:
    """Return q and k of all the streams' tokens, as [batch, token, (q, k), head, size].

    Each stream is [batch, token, (q, k, v), head, size], with a gain for its q and one for its k. A gain that
    is longer than a head belongs to a norm across all heads.
    """
    batch, _, _, heads, size = streams[0].shape
    out = streams[0].new_empty(batch, len(cos), 2, heads, size)
    starts = accumulate((stream.shape[1] for stream in streams), initial=0)
    for stream, start, *both in zip(streams, starts, gains[::2], gains[1::2], strict=False):
        if tokens := stream.shape[1]:
            tables = (table[start:].to(torch.float32).contiguous() for table in (cos, sin))
            height, across_heads = triton.next_power_of_2(heads), len(both[0]) > size
            sizes = heads, height, size, across_heads
            warps = 8 if height * size > 4096 else 4
            _kernel[tokens, batch](
                stream.contiguous(), *both, *tables, out[:, start:], len(cos), eps, *sizes, num_warps=warps
            )
    return out


@triton.jit
def _kernel(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    out_tokens: tl.tensor,
    eps: tl.tensor,
    heads: tl.constexpr,
    height: tl.constexpr,
    size: tl.constexpr,
    across_heads: tl.constexpr,
) -> None:
    """A program takes all the heads of a token, and so reads its angles once."""
    token, sample = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, height)[:, None], tl.arange(0, size)[None, :]
    cells, present = rows * size + columns, rows < heads
    cosines, sines = tl.load(cos + token * size + columns), tl.load(sin + token * size + columns)
    for part in tl.static_range(2):
        x = tl.load(
            qkv + ((sample * tl.num_programs(0) + token) * 3 + part) * heads * size + cells, present, 0.0
        )
        x = x.to(tl.float32)
        gain = k_gain if part else q_gain
        if across_heads:
            x *= tl.rsqrt(tl.sum(x * x) / (heads * size) + eps) * tl.load(gain + cells, present)
        else:
            x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / size + eps) * tl.load(gain + columns)
        real, imaginary = tl.split(tl.reshape(x, [height, size // 2, 2]))
        x = x * cosines + tl.reshape(tl.join(-imaginary, real), [height, size]) * sines
        tl.store(out + ((sample * out_tokens + token) * 2 + part) * heads * size + cells, x, present)
