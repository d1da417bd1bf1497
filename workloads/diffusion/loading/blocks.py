"""The steps that turn a transformer's blocks into a rank's share. They need no loader."""

from typing import Any

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from parallel import fsdp, tensor
from parallel.comm import Group
from parallel.layout import cut
from parallel.pipefusion import stages_by_size
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.mlp import GeluMlp
from workloads.kernels.fused import LinearGelu
from workloads.quantizing import fp8


def keep_stage(net: Any, adapter: type[Adapter], stages: Group, balance: str = "blocks") -> list[nn.Module]:
    """Set the blocks of other PipeFusion stages to None, and return this stage's."""
    adapter.rearrange(net)
    places = [(getattr(net, name), i) for name in adapter.block_lists for i in range(len(getattr(net, name)))]
    shares = cut(range(len(places)), stages.size)
    if balance == "weights":
        sizes = [sum(weight.numel() for weight in blocks[i].parameters()) for blocks, i in places]
        shares = stages_by_size(sizes, stages.size)
    for number, (blocks, index) in enumerate(places):
        if number not in shares[stages.rank]:
            blocks[index] = None
    return adapter.blocks_of(net)


def shard(block: nn.Module, adapter: type[Adapter], group: Group) -> None:
    """Keep this rank's tensor slice of a block."""
    tensor.split(block, adapter.tensor_plan_of(block), group)


def fuse(block: nn.Module, adapter: type[Adapter]) -> None:
    """Join a block's linear layers that share an input, and each GELU with the layer before it."""
    for path, parts in adapter.fused.items():
        _join(block, path, parts)
    for path, layer in list(block.named_modules()):
        if isinstance(layer, GELU) and layer.approximate == "tanh":
            block.set_submodule(path, LinearGelu(layer.proj))
    for path, layer in list(block.named_modules()):
        if type(layer) is FeedForward and isinstance(layer.net[0], LinearGelu):
            block.set_submodule(path, GeluMlp(layer))


def quantize(block: nn.Module, net: nn.Module, adapter: type[Adapter], kind: str) -> None:
    """Put a block's linear layers in the number format that the key `quantize` names."""
    if kind == "fp8":
        fp8.quantize(block, _lent(net, adapter))


def spread(block: nn.Module, net: nn.Module, adapter: type[Adapter], group: Group) -> None:
    """Keep this rank's FSDP share of a block."""
    fsdp.shard(block, group, _lent(net, adapter))


def _lent(net: nn.Module, adapter: type[Adapter]) -> set[nn.Module]:
    """The layers outside the blocks. What `rearrange` has lent them from a block must stay as it is."""
    rest = [part for name, part in net.named_children() if name not in adapter.block_lists]
    return set(nn.ModuleList(rest).modules())


def _join(block: nn.Module, path: str, parts: tuple[str, ...]) -> None:
    """Replace linear layers of one input with a single one, where the block has them."""
    parent_path, _, name = path.rpartition(".")
    parent = dict(block.named_modules()).get(parent_path)
    layers: list[Any] = [getattr(parent, part, None) for part in parts]
    if None in layers:
        return
    plain = all(isinstance(layer, nn.Linear) for layer in layers)
    setattr(parent, name, _as_one(layers) if plain else _InTurn(layers))
    for part in parts:
        delattr(parent, part)


def _as_one(layers: list[Any]) -> nn.Linear:
    fused = nn.Linear(1, 1, bias=layers[0].bias is not None, device="meta")
    for key, _ in list(fused.named_parameters()):
        joined = torch.cat([getattr(layer, key) for layer in layers])
        setattr(fused, key, nn.Parameter(joined, requires_grad=False))
    return fused


class _InTurn(nn.ModuleList):
    """Layers that cannot become one, because a LoRA is attached to some."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)
