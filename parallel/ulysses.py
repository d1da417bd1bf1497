"""This module is Ulysses: trade a share of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel import packing
from parallel.comm import Group
from parallel.kernel import Attend
from parallel.packing import Pack, moved


def ulysses(
    group: Group,
    sizes: Sequence[int],
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    pack: Pack = packing.pack,
) -> Tensor:
    """Run `attend` over the tokens of the whole group, of which rank i holds `sizes[i]`."""
    if group.size == 1:
        return attend(q, k, v)
    local_sizes = [sizes[group.rank]] * group.size

    def unpack(out: Tensor) -> Tensor:
        return out.unflatten(0, (group.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    message = pack((q, k, v), group.size)  # [peer × token, 3, batch, head, size]
    q, k, v = _AllToAll.apply(message, group, local_sizes, sizes).permute(1, 2, 0, 3, 4)
    out = moved(lambda x: x.transpose(0, 1).contiguous(), attend(q, k, v))
    return moved(unpack, _AllToAll.apply(out, group, sizes, local_sizes))


class _AllToAll(torch.autograd.Function):
    """This is an all-to-all with a backward pass, in which gradients go back the way activations came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        ctx.route = group, send, receive
        return group.all_to_all(x, send, receive).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        group, send, receive = ctx.route
        return group.all_to_all(grad, receive, send).wait(), None, None, None
