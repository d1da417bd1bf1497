"""Ring attention: queries stay put while blocks of keys and values go round."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel.comm import Group
from parallel.kernel import Kernel


def ring(group: Group, sizes: Sequence[int], kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention over the keys of the whole group, of which rank i holds `sizes[i]`."""
    if group.size == 1:
        return kernel(q, k, v)
    block = torch.stack([k.transpose(0, 1), v.transpose(0, 1)], dim=1)  # [token, 2, batch, head, size]
    total = None
    for hop in range(1, group.size + 1):
        # The next block travels while this one is attended to.
        arriving = group.shift(block, sizes[(group.rank - hop) % group.size]) if hop < group.size else None
        part = kernel.with_lse(q, *block.permute(1, 2, 0, 3, 4))
        total = merge(*total, *part) if total else part
        if arriving:
            block = arriving.wait()
    assert total is not None
    return total[0].to(q.dtype)


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys together, in float32, from the result for each."""
    weight = torch.sigmoid(other_lse - lse)
    return torch.lerp(out.float(), other.float(), weight), torch.logaddexp(lse, other_lse)
