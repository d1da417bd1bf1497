"""This module is FSDP for inference: a rank keeps a share of each block, and gathers a block before its use.

torch's FSDP gathers in hooks on a module's call, but our blocks run as compiled functions and are read
outside their call too. Also, only a transfer that goes through a `Group` is counted, and seen by a forecast.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.comm import Group, Transfer

_ALIGNMENT = 128  # in elements, so that kernels meet a gathered matrix as aligned as a separate tensor


def shard(block: nn.Module, group: Group, shared: Container[nn.Module] = ()) -> None:
    """Keep this rank's share of a block's weights. Layers that are `shared` with other code stay whole."""
    if group.size > 1:
        block.weight_shard = _Shard([layer for layer in block.modules() if layer not in shared], group)


def connect(model: nn.Module, group: Group) -> None:
    """Make sharded blocks gather over `group`. This is a separate step because weights outlive a mesh."""
    for layer in model.modules():
        if isinstance(layer, _Shard):
            layer.group = group


def in_turn(blocks: Sequence[Any]) -> Iterator[Any]:
    """Yield each block, which has its whole weights until the next is asked for.

    Meanwhile the next block's weights are gathered.
    """
    shards = [block.weight_shard for block in blocks if hasattr(block, "weight_shard")]
    if not shards:
        yield from blocks
        return
    ahead = [shards[0].gather()]
    for index, block in enumerate(blocks):
        with shards[index].holding(ahead.pop().wait()):
            ahead += [following.gather() for following in shards[index + 1 : index + 2]]
            yield block


class _Shard(nn.Module):
    """A _Shard is a slice of a block's matrices, laid end to end.

    Their layers hold None except within `holding`. Biases and norms stay whole: they are a thousandth of a
    block, and some are kept in float32.
    """

    group: Group

    def __init__(self, layers: Sequence[Any], group: Group) -> None:
        super().__init__()
        weighted = [layer for layer in layers if "weight" in dict(layer.named_parameters(recurse=False))]
        dtype = max((layer.weight for layer in weighted), key=Tensor.numel).dtype
        self._layers = [layer for layer in weighted if layer.weight.ndim > 1 and layer.weight.dtype == dtype]
        self._shapes = [layer.weight.shape for layer in self._layers]
        whole = torch.cat([_padded(layer.weight.flatten(), _ALIGNMENT) for layer in self._layers])
        share = _padded(whole, group.size * _ALIGNMENT).chunk(group.size)[group.rank]
        self.share = nn.Parameter(share.clone(), requires_grad=False)
        self._forget()

    def gather(self) -> Transfer[Tensor]:
        return self.group.gather_whole(self.share)

    @contextmanager
    def holding(self, whole: Tensor) -> Iterator[None]:
        start = 0
        for layer, shape in zip(self._layers, self._shapes, strict=True):
            matrix = whole.narrow(0, start, shape.numel()).view(shape)
            layer.weight = nn.Parameter(matrix, requires_grad=False)
            start += shape.numel() + -shape.numel() % _ALIGNMENT
        try:
            yield
        finally:
            self._forget()

    def _forget(self) -> None:
        for layer in self._layers:
            layer.weight = None


def _padded(flat: Tensor, multiple: int) -> Tensor:
    missing = -len(flat) % multiple
    return F.pad(flat, (0, missing)) if missing else flat
