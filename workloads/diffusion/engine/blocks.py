"""This module prepares a transformer's blocks for one rank: it splits, fuses, quantizes and stores them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from parallel import fsdp, tensor
from parallel.comm import Group
from parallel.layout import cut
from parallel.mesh import Mesh
from parallel.pipefusion import stages_by_size
from workloads.base import Rank
from workloads.diffusion import experts
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.engine import modulation
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import weights
from workloads.diffusion.mlp import GeluMlp
from workloads.kernels.fused import LinearGelu
from workloads.offloading.blocks import Offload
from workloads.quantizing import fp8
from workloads.runtime.tuning import WIDE_NORMS
from workloads.spec import BadInput


def prepare(
    net: Any,
    adapter: type[Adapter],
    mesh: Mesh,
    quantize: str,
    *,
    balance_stages: str = "blocks",
    materialise: Callable[[nn.Module], None] | None = None,
    modulate_ahead: bool = False,
    offload: Offload | None = None,
) -> None:
    """Reduce the transformer's blocks to this rank's share, in place. Call `connect` before running them.

    `materialise` gives an empty block its weights, so that only one whole block is in memory at a time.
    `modulate_ahead` is for a loop that knows all of its timesteps in advance.
    """
    blocks = _keep_stage(net, adapter, mesh.pipefusion, balance_stages)
    for index, block in enumerate(blocks):
        if materialise:
            materialise(block)
        tensor.split(block, through_loras(block, adapter.tensor_plan_of(block)), mesh.tensor)
        _fuse(block, adapter)
        if quantize != "none":
            fp8.quantize(block, _lent(net, adapter))
        if modulate_ahead:
            modulation.mark(block, adapter)
        fsdp.shard(block, mesh.fsdp, _lent(net, adapter))
        if offload:
            offload.take(blocks, index, _lent(net, adapter))


def load(adapter: type[Adapter], config: DiffusionConfig, rank: Rank) -> list[Any]:
    """Load the model's transformers and prepare them, block by block. The blocks of other stages are None."""
    model = config.model
    nets = {part: weights.empty(model.transformer) for part in experts.transformers(model)}
    offload = None
    if config.offload:
        blocks = [adapter.blocks_of(net) for net in nets.values()]
        item_bytes = rank.dtype.itemsize if config.quantize == "none" else 1
        offload = Offload(config.offload, blocks, item_bytes, rank.mesh, rank.gather)
    for part, net in nets.items():
        materialise = weights.materialiser(net, model, part, rank.device, rank.dtype)
        prepare(
            net,
            adapter,
            rank.mesh,
            config.quantize,
            balance_stages=model.balance_stages,
            materialise=materialise,
            modulate_ahead=True,
            offload=offload,
        )
        materialise(net)  # buffers stay on the CPU: an adapter takes what it needs of them in `positions`
    return list(nets.values())


def connect(net: nn.Module, mesh: Mesh) -> None:
    """Give the split layers this mesh's process groups. Prepared weights may outlive a mesh."""
    tensor.connect(net, mesh.tensor)
    fsdp.connect(net, mesh.fsdp)


def compile_each(blocks: Iterable[Any], device: torch.device, compiler: Callable[..., Any]) -> list[Any]:
    """Compile each block's forward pass, by `tuning.compiled` or `tuning.compiled_as_guest`."""
    options = WIDE_NORMS if device.type == "cuda" else None
    return [compiler(block.forward, options) for block in blocks]


def through_loras(module: nn.Module, plan: tensor.Plan) -> tensor.Plan:
    """Move the plan's entry for each layer with an attached LoRA to its base layer and to one factor."""
    layers = dict(module.named_modules())
    moved = {}
    for path, how in plan.items():
        layer: Any = layers.get(path)
        if not hasattr(layer, "base_layer"):
            moved[path] = how
            continue
        if not hasattr(layer, "lora_A") or layer.lora_variant:
            raise BadInput(f"tensor parallel splits plain LoRAs only, not DoRA or the like, as on {path}")
        factor = "lora_B" if isinstance(how, tensor.Column) else "lora_A"
        moved |= {f"{path}.{part}": how for part in ["base_layer", *(f"{factor}.{x}" for x in layer.lora_A)]}
    return moved


def _keep_stage(net: Any, adapter: type[Adapter], stages: Group, balance: str) -> list[nn.Module]:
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


def _fuse(block: nn.Module, adapter: type[Adapter]) -> None:
    """Join a block's linear layers that share an input, and each GELU with the layer before it."""
    for path, parts in adapter.fused.items():
        _join(block, path, parts)
    for path, layer in list(block.named_modules()):
        if isinstance(layer, GELU) and layer.approximate == "tanh":
            block.set_submodule(path, LinearGelu(layer.proj))
    for path, layer in list(block.named_modules()):
        if type(layer) is FeedForward and isinstance(layer.net[0], LinearGelu):
            block.set_submodule(path, GeluMlp(layer))


def _lent(net: nn.Module, adapter: type[Adapter]) -> set[nn.Module]:
    """Return the layers outside the blocks. One that `rearrange` took from a block must not change."""
    rest = [part for name, part in net.named_children() if name not in adapter.block_lists]
    return set(nn.ModuleList(rest).modules())


def _join(block: nn.Module, path: str, parts: tuple[str, ...]) -> None:
    """Replace linear layers that share an input with a single one, if the block has them."""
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
    """_InTurn runs layers that an attached LoRA keeps from being fused, and joins their outputs."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)
