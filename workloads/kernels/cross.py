"""This module is cross-attention to a short text, whose keys fit one tile and so one pass of softmax."""

import triton
import triton.language as tl
from torch import Tensor


def attend(q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
    """Compute what `fused.short_attention` describes."""
    batch, queries, heads, size = q.shape
    q, keys = q.contiguous(), kv.shape[1]
    out, width = q.new_empty(q.shape), max(triton.next_power_of_2(keys), 16)
    height = 128 if width <= 32 else 64
    grid = heads * triton.cdiv(queries, height), batch
    _kernel[grid](q, kv.contiguous(), bias.contiguous(), out, queries, keys, heads, size, height, width)
    return out


@triton.jit
def _kernel(
    q: tl.tensor,
    kv: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A head is taken as a tile of 64 columns and a tail of up to 16."""
    head, sample = tl.program_id(0) % heads, tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) // heads * height + tl.arange(0, height))[:, None]
    words, main, tail = tl.arange(0, width), tl.arange(0, 64)[None, :], 64 + tl.arange(0, 16)[None, :]
    at, present = ((sample * queries + rows) * heads + head) * size, rows < queries
    k, in_text = kv + ((sample * keys + words[:, None]) * 2 * heads + head) * size, words[:, None] < keys
    v = k + heads * size

    query, query_tail = tl.load(q + at + main, present), tl.load(q + at + tail, present & (tail < size), 0.0)
    key, key_tail = tl.load(k + main, in_text, 0.0), tl.load(k + tail, in_text & (tail < size), 0.0)
    value, value_tail = tl.load(v + main, in_text, 0.0), tl.load(v + tail, in_text & (tail < size), 0.0)
    mask = tl.load(bias + sample * keys + words, words < keys, float("-inf")).to(tl.float32)

    scores = tl.dot(query_tail, tl.trans(key_tail), tl.dot(query, tl.trans(key))) * size**-0.5 + mask[None, :]
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = (weights / tl.sum(weights, 1)[:, None]).to(query.dtype)
    tl.store(out + at + main, tl.dot(weights, value), present)
    tl.store(out + at + tail, tl.dot(weights, value_tail), present & (tail < size))
