"""This module merges ring attention's parts in one kernel. Unfused, that can outlast the attention."""

import math
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from parallel.kernel import Part

_ROWS = 8  # each is one head of one token
_AT_ONCE = 8  # parts that wait for one pass. Each is as large as the queries


def merge_all(parts: Iterator[Part], dtype: torch.dtype) -> Part:
    """Do as `Kernel.merge_all` does."""
    held: list[Part] = []
    for part in parts:
        held = [_merged(held, torch.float32), part] if len(held) == _AT_ONCE else [*held, part]
    return _merged(held, dtype)


def _merged(parts: Sequence[Part], dtype: torch.dtype) -> Part:
    first, first_lse = parts[0]
    batch, tokens, heads, size = first.shape
    out, lse = first.new_empty(first.shape, dtype=dtype), first_lse.new_empty(first_lse.shape)
    outs, lses = zip(*parts, (out, lse), strict=True)
    # Triton loads 16 bytes at once only if it can see that heads are aligned, which at size 72 it cannot.
    unit = math.gcd(8, *(stride for x in outs for stride in x.stride()[:3]))
    outs = tuple((x, *(stride // unit for stride in x.stride()[:3])) for x in outs)
    lses = tuple((x, *x.stride()[:3]) for x in lses)
    grid = triton.cdiv(tokens * heads, _ROWS), batch
    _kernel[grid](outs, lses, tokens, len(parts), unit, heads, size, _ROWS, triton.next_power_of_2(size))
    return out, lse


@triton.jit
def _kernel(
    outs: tl.tuple,
    lses: tl.tuple,
    tokens: tl.tensor,
    parts: tl.constexpr,
    unit: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Merge the parts. The last entries of `outs` and of `lses` receive the result."""
    rows = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    columns = tl.arange(0, width)[None, :]
    present = rows < tokens * heads
    inside = present & (columns < size)
    top = tl.full([height, 1], float("-inf"), tl.float32)
    for part in tl.static_range(parts):
        top = tl.maximum(top, tl.load(_rows(lses[part], rows, heads), present, 0.0))
    total, sums = tl.zeros([height, 1], tl.float32), tl.zeros([height, width], tl.float32)
    for part in tl.static_range(parts):
        weight = tl.exp(tl.load(_rows(lses[part], rows, heads), present, 0.0) - top)
        total += weight
        sums += weight * tl.load(_rows(outs[part], rows, heads, unit) + columns, inside).to(tl.float32)
    tl.store(_rows(outs[parts], rows, heads, unit) + columns, sums * (1 / total), inside)
    tl.store(_rows(lses[parts], rows, heads), top + tl.log(total), present)


@triton.jit
def _rows(x: tl.tuple, rows: tl.tensor, heads: tl.constexpr, unit: tl.constexpr = 1) -> tl.tensor:
    """Return the rows' addresses. `x` is a pointer and the strides of sample, token and head, in `unit`s."""
    sample, token, head = (
        tl.program_id(1).to(tl.int64),
        (rows // heads).to(tl.int64),
        (rows % heads).to(tl.int64),
    )
    return x[0] + (sample * x[1] + token * x[2] + head * x[3]) * unit
