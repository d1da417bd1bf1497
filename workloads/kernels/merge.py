"""Ring attention's merge in one kernel. Unfused, it takes longer than a small block's attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 16


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """As `Kernel.merge`."""
    batch, tokens, heads, size = out.shape
    results = [x.new_empty(x.shape, dtype=torch.float32) for x in (out, lse)]
    tensors = [(x, *x.stride()[:3]) for x in (out, lse, other, other_lse, *results)]
    grid = triton.cdiv(tokens, _TOKENS), heads, batch
    _kernel[grid](*tensors, tokens, size, _TOKENS, triton.next_power_of_2(size))
    return results[0], results[1]


@triton.jit
def _kernel(
    out: tl.tuple,
    lse: tl.tuple,
    other: tl.tuple,
    other_lse: tl.tuple,
    new: tl.tuple,
    new_lse: tl.tuple,
    tokens: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    columns = tl.arange(0, width)[None, :]
    present = rows < tokens
    inside = present & (columns < size)
    ours, theirs = tl.load(_rows(lse, rows), present), tl.load(_rows(other_lse, rows), present)
    start = tl.load(_rows(out, rows) + columns, inside).to(tl.float32)
    end = tl.load(_rows(other, rows) + columns, inside).to(tl.float32)
    tl.store(_rows(new, rows) + columns, start + tl.sigmoid(theirs - ours) * (end - start), inside)
    tl.store(
        _rows(new_lse, rows), tl.maximum(ours, theirs) + tl.log(1 + tl.exp(-tl.abs(ours - theirs))), present
    )


@triton.jit
def _rows(x: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """`x` is a pointer, and the strides of sample, token and head."""
    sample, head = tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64)
    return x[0] + sample * x[1] + rows.to(tl.int64) * x[2] + head * x[3]
