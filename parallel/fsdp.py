"""This module is FSDP for inference: a rank keeps a share of each block, and gathers a block before its use.

The gathers go through a `Group`, so that their bytes are counted and a forecast sees them.
"""

from collections.abc import Container

from torch import Tensor, nn

from parallel.comm import Group, Transfer
from parallel.fetching import ALIGNMENT, Source, padded


def shard(block: nn.Module, group: Group, shared: Container[nn.Module] = ()) -> None:
    """Keep this rank's share of a block's weights. Layers that are `shared` with other code stay whole."""
    if group.size > 1:
        _Shard(block, shared, group)


def connect(model: nn.Module, group: Group) -> None:
    """Make sharded blocks gather over `group`. This is a separate step because weights outlive a mesh."""
    for layer in model.modules():
        if isinstance(layer, _Shard):
            layer.group = group


class _Shard(Source):
    """A _Shard is this rank's slice of a block's matrices."""

    def __init__(self, block: nn.Module, shared: Container[nn.Module], group: Group) -> None:
        self.group = group
        super().__init__(block, shared)

    def store(self, whole: Tensor) -> None:
        share = padded(whole, self.group.size * ALIGNMENT).chunk(self.group.size)[self.group.rank]
        self.share = nn.Parameter(share.clone(), requires_grad=False)

    def fetch(self) -> Transfer[Tensor]:
        return self.group.gather_whole(self.share)
