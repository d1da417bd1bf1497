"""Copies that only move whole heads about, as packing a message does."""

from collections.abc import Callable

import torch
from torch import Tensor


def moved(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`move(*tensors)`. A strided copy costs by the element, so where it can it takes 8 bytes for one."""
    if all(map(_in_words, tensors)):
        return move(*(x.view(torch.int64) for x in tensors)).view(tensors[0].dtype)
    return move(*tensors)


def _in_words(x: Tensor) -> bool:
    sizes = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    return not x.requires_grad and x.stride(-1) == 1 and all(n * x.element_size() % 8 == 0 for n in sizes)
