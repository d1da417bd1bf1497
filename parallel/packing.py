"""This module copies whole heads into the messages that Ulysses and ring send."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Pack = Callable[[Sequence[Tensor], int], Tensor]


def moved(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Return `move(*tensors)`, on 8-byte words if it can, since a strided copy costs by the element."""
    if all(map(_in_words, tensors)):
        return move(*(x.view(torch.int64) for x in tensors)).view(tensors[0].dtype)
    return move(*tensors)


def pack(tensors: Sequence[Tensor], peers: int) -> Tensor:
    """Build one message with a share of the heads for each peer: [peer × token, tensor, batch, head, size].

    Tokens come first, so uneven shards need no padding.
    """

    def stack(*words: Tensor) -> Tensor:
        by_peer = [x.unflatten(2, (peers, -1)).permute(2, 1, 0, 3, 4) for x in words]
        return torch.stack(by_peer, dim=2).flatten(0, 1)

    return moved(stack, *tensors)


def _in_words(x: Tensor) -> bool:
    sizes = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    return not x.requires_grad and x.stride(-1) == 1 and all(n * x.element_size() % 8 == 0 for n in sizes)
