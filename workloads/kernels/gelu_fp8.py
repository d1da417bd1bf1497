"""This module applies the GELU and rounds to FP8 in one pass, where the compiler would take two."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rounded_gelu(x: Tensor, beside: Tensor | None, top: int) -> tuple[Tensor, Tensor]:
    """Return `beside` followed by the tanh GELU of `x` in FP8, and scales that bring its rows to 2**top."""
    rows, width, before = x.shape[:-1], x.shape[-1], 0 if beside is None else beside.shape[-1]
    out = x.new_empty(*rows, before + width, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(*rows, 1, dtype=torch.float32)
    x, beside = x.contiguous(), x if beside is None else beside.contiguous()
    padded = [triton.next_power_of_2(n) for n in (width, max(before, 1))]
    warps = min(max(padded[0] // 1024, 1), 16)
    _kernel[rows.numel(),](x, beside, out, scale, top, width, before, *padded, num_warps=warps)
    return out, scale


@triton.jit
def _kernel(
    x: tl.tensor,
    beside: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    top: tl.constexpr,
    width: tl.constexpr,
    before: tl.constexpr,
    padded: tl.constexpr,
    before_padded: tl.constexpr,
) -> None:
    """A program holds one row in its registers."""
    row, columns, first = tl.program_id(0).to(tl.int64), tl.arange(0, padded), tl.arange(0, before_padded)
    values = tl.load(x + row * width + columns, columns < width, 0.0).to(tl.float32)
    others = tl.load(beside + row * before + first, first < before, 0.0).to(tl.float32)
    inner = values * (0.7978845608028654 + 0.035677408136300125 * values * values)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    values = 0.5 * values + 0.5 * values * tanh

    largest = tl.maximum(tl.max(tl.abs(values)), tl.max(tl.abs(others)))
    exponent = tl.floor(tl.log2(tl.maximum(largest, 2.0**-60))) - top
    out += row * (before + width)
    tl.store(out + first, (others * tl.exp2(-exponent)).to(tl.float8e4nv), first < before)
    tl.store(out + before + columns, (values * tl.exp2(-exponent)).to(tl.float8e4nv), columns < width)
    tl.store(scale + row, tl.exp2(exponent))
