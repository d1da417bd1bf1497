"""Builds a rank's part of a transformer, one block at a time: the whole is never in memory."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.models.activations import GELU
from torch import Tensor, nn

from parallel import tensor
from parallel.layout import cut
from parallel.pipefusion import stages_by_size
from results.records import one_line
from workloads import seeded
from workloads.base import Rank
from workloads.diffusion import checkpoint, scenes
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.stored import Stored
from workloads.kernels.fused import LinearGelu
from workloads.spec import BadInput, Config

Read = Callable[[str, torch.Size], Tensor]


def build(config: Config) -> Any:
    """The diffusers object that a config with a `_class_name` describes."""
    return getattr(diffusers, config["_class_name"]).from_config(config)


def load(adapter: type[Adapter], model: Config, rank: Rank) -> Any:
    """The transformer, with this rank's tensor slice of its stage's blocks. Other blocks are None."""
    net = _empty(model, "transformer")
    fill = _filler(net, model, "transformer", rank.device, rank.dtype)
    adapter.rearrange(net)
    places = [(getattr(net, name), i) for name in adapter.block_lists for i in range(len(getattr(net, name)))]
    stages = cut(range(len(places)), rank.mesh.pipefusion.size)
    if model["balance_stages"] == "weights":
        sizes = [sum(weight.numel() for weight in blocks[i].parameters()) for blocks, i in places]
        stages = stages_by_size(sizes, len(stages))
    for number, (blocks, index) in enumerate(places):
        if number not in stages[rank.mesh.pipefusion.rank]:
            blocks[index] = None
            continue
        fill(blocks[index])
        tensor.split(blocks[index], adapter.tensor_plan, rank.mesh.tensor)
        for path, parts in adapter.fused.items():
            _fuse(blocks[index], path, parts)
        for path, layer in list(blocks[index].named_modules()):
            if isinstance(layer, GELU) and layer.approximate == "tanh":
                blocks[index].set_submodule(path, LinearGelu(layer.proj))
    fill(net)
    return net  # buffers stay on the CPU: an adapter takes what it needs of them in `positions`


def load_vae(model: Config, device: torch.device, dtype: torch.dtype) -> Any:
    """The VAE, less its encoder."""
    vae = _empty(model, "vae")
    _filler(vae, model, "vae", device, dtype)(vae)
    return vae.to(device)


def check(model: Config, part: str) -> None:
    """See that the stored weights of a part are those of the model that its config describes."""
    if (folder := _folder(model, part)) is None:
        return
    try:
        stored = Stored(folder)
        build(model["scheduler"])
        with torch.device("meta"):
            net = _empty(model, part)
        for name, empty in net.state_dict().items():
            stored.require(name, empty.shape)
    except Exception as fault:  # whatever it is, every rank would meet it too
        reason = one_line(str(fault), 200)
        raise BadInput(f"model.checkpoint={model['checkpoint']} does not load: {reason}") from None


def _folder(model: Config, part: str) -> Path | None:
    """Where the weights of the transformer or the VAE lie. With no folder, they are random."""
    if model["checkpoint"] is not None:
        return checkpoint.folder(model) / part
    return scenes.FOLDER / part if model["trained"] else None


def _empty(model: Config, part: str) -> Any:
    with init_empty_weights(include_buffers=False):
        net = build(model[part]).eval()
    if part == "vae":
        net.encoder = net.quant_conv = None
    return net


def _filler(
    net: Any, model: Config, part: str, device: torch.device, dtype: torch.dtype
) -> Callable[[nn.Module], None]:
    """A function that gives any module of `net` the weights that it still lacks."""
    names = {parameter: name for name, parameter in net.named_parameters()}
    in_float32 = set(net._keep_in_fp32_modules or ())
    read: Read = partial(random_weight, device=device)
    if folder := _folder(model, part):
        read = Stored(folder)
        for name, buffer in net.named_buffers():
            if name in net.state_dict():  # such as a table of positions
                buffer.copy_(read(name, buffer.shape))

    def fill(module: nn.Module) -> None:
        for layer in module.modules():
            for own_name, empty in list(layer.named_parameters(recurse=False)):
                if name := names.pop(empty, None):
                    kind = torch.float32 if in_float32.intersection(name.split(".")) else dtype
                    value = read(name, empty.shape).to(device, kind, copy=True)
                    setattr(layer, own_name, nn.Parameter(value, requires_grad=False))

    return fill


def _fuse(block: nn.Module, path: str, parts: tuple[str, ...]) -> None:
    """Replace linear layers of one input with a single one, where the block has them."""
    parent_path, _, name = path.rpartition(".")
    parent = dict(block.named_modules()).get(parent_path)
    layers: list[Any] = [getattr(parent, part, None) for part in parts]
    if None in layers:
        return
    fused = nn.Linear(1, 1, bias=layers[0].bias is not None, device="meta")
    for key, _ in list(fused.named_parameters()):
        joined = torch.cat([getattr(layer, key) for layer in layers])
        setattr(fused, key, nn.Parameter(joined, requires_grad=False))
    setattr(parent, name, fused)
    for part in parts:
        delattr(parent, part)


def random_weight(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Scaled so that every branch matters: with small weights, broken attention barely moves the output."""
    values = seeded.uniform(name, shape, device)
    if name.endswith("bias"):
        return values * 0.1
    if not name.endswith("weight"):  # a table of shifts, scales and gates
        return values * 0.3
    if len(shape) == 1:  # a norm's gain
        return values * 0.1 + 1
    gain = 1.5 if name.endswith(("to_q.weight", "to_k.weight")) else 1.0  # attention far from uniform
    return values * (gain / math.sqrt(shape[1:].numel()))
