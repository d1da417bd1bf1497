"""This module is ring attention: queries stay on their rank while blocks of keys and values go round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.comm import Group
from parallel.kernel import Kernel, Part
from parallel.layout import cut

_ALL = slice(None)


def ring(group: Group, sizes: Sequence[int], kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention over the keys of the whole group, of which rank i holds `sizes[i]`.

    With a causal kernel, the ranks must hold the tokens that `zigzag` gives them.
    """
    if group.size == 1:
        return kernel(q, k, v)
    return _Ring.apply(q, k, v, group, sizes, kernel)


def zigzag(tokens: int, ranks: int) -> list[tuple[range, range]]:
    """Give each rank an early and a late range of tokens, so that a causal mask leaves all equal work."""
    ranges = cut(range(tokens), 2 * ranks)
    return [(ranges[rank], ranges[-1 - rank]) for rank in range(ranks)]


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, group: Group, sizes: Sequence[int], kernel: Kernel
    ) -> Tensor:
        out, lse = kernel.merge_all(_parts(group, sizes, kernel, q, k, v), q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring = group, sizes, kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Send the blocks round again.

        Their gradients follow one hop behind, and take one more hop to reach the block's owner.
        """
        (q, k, v, out, lse), (group, sizes, kernel) = ctx.saved_tensors, ctx.ring
        grad_q, arriving = torch.zeros_like(q, dtype=torch.float32), None
        for source, keys, values in _blocks(group, sizes, kernel.pack((k, v), 1)):
            attend, rows, columns = _visible(kernel, sizes, group.rank, source)
            inputs = grad[:, rows], q[:, rows], keys[:, columns], values[:, columns]
            parts = attend.backward(*inputs, out[:, rows], lse[:, rows]) if q[:, rows].numel() else None
            block = arriving.wait() if arriving else grad_q.new_zeros(k.shape[1], 2, len(k), *k.shape[2:])
            if parts:
                totals = grad_q[:, rows], *_unpack(block[columns])
                for total, part in zip(totals, parts, strict=True):
                    total += part
            arriving = group.shift(block, sizes[source - 1])
        assert arriving is not None
        return *(x.to(q.dtype) for x in (grad_q, *_unpack(arriving.wait()))), None, None, None


def _parts(
    group: Group, sizes: Sequence[int], kernel: Kernel, q: Tensor, k: Tensor, v: Tensor
) -> Iterator[Part]:
    """Yield attention over each rank's keys in turn."""
    for source, keys, values in _blocks(group, sizes, kernel.pack((k, v), 1)):
        attend, rows, columns = _visible(kernel, sizes, group.rank, source)
        if q[:, rows].numel():
            out, lse = attend.with_lse(q[:, rows], keys[:, columns], values[:, columns])
            if rows.start:  # the queries before it see none of these keys
                before = 0, 0, 0, 0, rows.start, 0
                out, lse = F.pad(out, before), F.pad(lse, before, value=-torch.inf)
            yield out, lse


def _blocks(group: Group, sizes: Sequence[int], block: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each rank's number, keys and values, starting with this rank's `block`."""
    for hop in range(group.size):
        source = (group.rank - hop) % group.size
        # The next block travels while this one is attended to.
        arriving = group.shift(block, sizes[source - 1]) if hop + 1 < group.size else None
        yield source, *_unpack(block)
        if arriving:
            block = arriving.wait()


def _unpack(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values of a block, which is [token, 2, batch, head, size]."""
    return block[:, 0].transpose(0, 1), block[:, 1].transpose(0, 1)


def _visible(kernel: Kernel, sizes: Sequence[int], rank: int, source: int) -> tuple[Kernel, slice, slice]:
    """Return the kernel, and which of `rank`'s queries see which of `source`'s keys.

    Under a causal mask, only a rank's own block needs the kernel to apply that mask.
    """
    if not kernel.causal or source == rank:
        return kernel.for_block(source), _ALL, _ALL
    early = [len(first) for first, _ in zigzag(sum(sizes), len(sizes))]
    unmasked = replace(kernel, causal=False)
    if source < rank:
        return unmasked, _ALL, slice(early[source])
    return unmasked, slice(early[rank], None), _ALL
