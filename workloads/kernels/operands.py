"""This module prepares q, k and v for the GPU kernels of `blockwise`, in one pass over each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workloads.kernels import e4m3
from workloads.kernels.blockwise import BLOCK

_BLOCK, _TOP, _TRAILER = tl.constexpr(BLOCK), tl.constexpr(e4m3.TOP), tl.constexpr(e4m3.TRAILER)
_PACKED_AT_ONCE = 32  # tokens


class Operand(NamedTuple):
    values: Tensor  # [batch, token, head × width], with zeros beyond the last token and a head's size
    exponents: Tensor | None  # of each block's scale in FP8: [batch, head, block]
    sums: Tensor  # of each block's tokens: [batch, head, block, size]


class Work(NamedTuple):
    """A Work is all that an attention kernel needs besides q, k and v."""

    out: Tensor
    lse: Tensor
    sample_stride: int  # of `out`
    token_stride: int
    batch: int
    heads: int
    queries: int
    keys: int
    order: Tensor | None = None  # where each query's output goes
    lists: Tensor | None = None  # for each block of queries, its blocks of keys in descending order
    counts: Tensor | None = None  # how many of each list count
    q_exponents: Tensor | None = None
    k_exponents: Tensor | None = None
    v_exponents: Tensor | None = None

    @classmethod
    def like(cls, q: Tensor, keys: int, dtype: torch.dtype) -> "Work":
        """Allocate the results. The output is in the order of `q`, so that Ulysses sends it as it is."""
        batch, queries, heads, _ = q.shape
        out = torch.empty_like(q[..., : e4m3.head_size(q)], dtype=dtype)
        if out.stride()[2:] != (out.shape[3], 1):
            out = out.new_empty(out.shape)
        lse = q.new_empty(batch, queries, heads, 1, dtype=torch.float32)
        return cls(out, lse, out.stride(0), out.stride(1), batch, heads, queries, keys)

    @property
    def tasks(self) -> int:
        return self.batch * self.heads * triton.cdiv(self.queries, BLOCK)


def padded_size(size: int) -> int:
    return max(triton.next_power_of_2(size), 32)


def arrange(
    x: Tensor,
    order: Tensor | None,
    dtype: torch.dtype,
    mean: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
) -> Operand:
    """Return the tokens of `x` that `order` lists, less `mean`, in blocks and in `dtype`.

    Tensor cores take FP8 values only `transposed`, with a block's tokens side by side. `interleaved` also
    puts each 16 tokens in the order in which a warp's registers hold their scores.
    """
    batch, tokens, heads, _ = x.shape
    tokens, size = tokens if order is None else len(order), e4m3.head_size(x)
    blocks, width = triton.cdiv(tokens, BLOCK), padded_size(size)
    shape = (heads * width, blocks * BLOCK) if transposed else (blocks * BLOCK, heads * width)
    operand = Operand(
        x.new_empty(batch, *shape, dtype=dtype),
        x.new_empty(batch, heads, blocks, dtype=torch.float32) if dtype == e4m3.FORMAT else None,
        x.new_empty(batch, heads, blocks, size, dtype=torch.float32),
    )
    x = x if x.stride(3) == 1 else x.contiguous()
    options = size, width, transposed, interleaved
    _arrange[heads * blocks, batch](
        x, *x.stride()[:3], order, mean, *operand, tokens, heads, *options, num_warps=8
    )
    return operand


@triton.jit
def _arrange(
    x: tl.tensor,
    sample_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    order: tl.tensor,
    mean: tl.tensor,
    out: tl.tensor,
    exponents: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    transposed: tl.constexpr,
    interleaved: tl.constexpr,
) -> None:
    """A program takes one block of one head."""
    head, block, sample = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.program_id(1).to(tl.int64)
    blocks, columns = tl.cdiv(tokens, _BLOCK), tl.arange(0, width)
    places = block.to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    rows = places
    if interleaved:
        rows = (rows & ~14) | (rows & 2) << 2 | (rows & 12) >> 1
    present = rows < tokens
    if order is not None:
        rows = tl.load(order + rows, present, 0).to(tl.int64)
    inside = present[:, None] & (columns < size)[None, :]
    starts = x + sample * sample_stride + rows[:, None] * token_stride + head * head_stride
    values = tl.load(starts + columns[None, :], inside, 0)
    if x.dtype.element_ty == tl.uint8:
        token_exponents = tl.load(starts + size, present[:, None], 0).to(tl.int8).to(tl.float32)
        values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * tl.exp2(token_exponents)
    values = values.to(tl.float32)
    if mean is not None:
        means = tl.load(mean + (sample * heads + head) * size + columns, columns < size)
        values = tl.where(inside, values - means[None, :], 0.0)

    cell, exponent = (sample * heads + head) * blocks + block, 0.0
    if exponents is not None:
        exponent = _exponent(tl.max(tl.abs(values)))
        tl.store(exponents + cell, exponent)
        values *= tl.exp2(-exponent)
    values = values.to(out.dtype.element_ty)
    out += sample * blocks * _BLOCK * heads * width
    channels = (head * width + columns).to(tl.int64)
    if transposed:
        tl.store(out + channels[None, :] * blocks * _BLOCK + places[:, None], values)
    else:
        tl.store(out + places[:, None] * heads * width + channels[None, :], values)
        total = tl.sum(values.to(tl.float32), 0) * tl.exp2(exponent)
        tl.store(sums + cell * size + columns, total, columns < size)


def pack(x: Tensor, mean: Tensor | None) -> Tensor:
    """Do as `e4m3.pack` does."""
    batch, tokens, heads, size = x.shape
    out = x.new_empty(batch, tokens, heads, size + e4m3.TRAILER, dtype=torch.uint8)
    x = x if x.stride(3) == 1 else x.contiguous()
    grid = heads * triton.cdiv(tokens, _PACKED_AT_ONCE), batch
    _pack[grid](x, *x.stride()[:3], mean, out, tokens, heads, size, padded_size(size), _PACKED_AT_ONCE)
    return out


@triton.jit
def _pack(
    x: tl.tensor,
    sample_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    mean: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    head, sample = tl.program_id(0) % heads, tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) // heads * height + tl.arange(0, height)).to(tl.int64)[:, None]
    columns = tl.arange(0, width)[None, :]
    inside = (rows < tokens) & (columns < size)
    source = x + sample * sample_stride + rows * token_stride + head * head_stride
    values = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if mean is not None:
        values -= tl.load(mean + (sample * heads + head) * size + columns, columns < size, 0.0)
    exponent = _exponent(tl.max(tl.abs(values), 1))[:, None]
    codes = (values * tl.exp2(-exponent)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    out += ((sample * tokens + rows) * heads + head) * (size + _TRAILER)
    tl.store(out + columns, codes, inside)
    trailer = size + tl.arange(0, _TRAILER)[None, :]
    tl.store(out + trailer, exponent.to(tl.int8).to(tl.uint8), rows < tokens)


@triton.jit
def _exponent(largest: tl.tensor) -> tl.tensor:
    """Return the exponent of the scale. Its floor keeps the ratio of two blocks' scales within range."""
    return tl.floor(tl.log2(tl.maximum(largest, 2.0**-30))) - _TOP
