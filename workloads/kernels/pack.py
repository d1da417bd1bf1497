"""This module builds a Ulysses or ring message in one kernel, where torch takes three."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor


def takes(tensors: Sequence[Tensor]) -> bool:
    """Return whether each token's heads lie side by side and no gradient is wanted, as `pack` requires."""
    return all(x.numel() and x.stride()[2:] == (x.shape[3], 1) and not x.requires_grad for x in tensors)


def pack(tensors: Sequence[Tensor], peers: int) -> Tensor:
    """Do as `parallel.packing.pack` does."""
    batch, tokens, heads, size = tensors[0].shape
    out = tensors[0].new_empty(peers * tokens, len(tensors), batch, heads // peers, size)
    sources, width = tuple((x, *x.stride()[:2]) for x in tensors), heads * size
    _kernel[tokens, batch](sources, out, len(tensors), width, width // peers, triton.next_power_of_2(width))
    return out


@triton.jit
def _kernel(
    sources: tl.tuple,
    out: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    share: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """A source is a pointer, and the strides of sample and token. A program takes one token of each."""
    token, sample = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, padded)
    rows = (columns // share).to(tl.int64) * tl.num_programs(0) + token
    for part in tl.static_range(count):
        source, sample_stride, token_stride = sources[part]
        x = tl.load(source + sample * sample_stride + token * token_stride + columns, columns < width)
        at = ((rows * count + part) * tl.num_programs(1) + sample) * share + columns % share
        tl.store(out + at, x, columns < width)
