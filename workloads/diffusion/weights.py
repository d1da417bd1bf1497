"""Builds a rank's part of a transformer, one block at a time: the whole is never in memory."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from parallel import tensor
from parallel.layout import cut
from workloads import seeded
from workloads.base import Rank
from workloads.diffusion import checkpoint
from workloads.diffusion.adapter import Adapter
from workloads.spec import Config

Read = Callable[[str, torch.Size], Tensor]


def build(config: Config) -> Any:
    """The diffusers object that a config with a `_class_name` describes."""
    return getattr(diffusers, config["_class_name"]).from_config(config)


def load(adapter: type[Adapter], model: Config, rank: Rank) -> Any:
    """The transformer, with this rank's tensor slice of its stage's blocks. Other blocks are None."""
    with init_empty_weights(include_buffers=False):
        net = build(model["transformer"]).eval()
    names = {id(parameter): name for name, parameter in net.named_parameters()}
    read = _reader(model, rank.device)

    def fill(module: nn.Module) -> None:
        for layer in module.modules():
            for own_name, empty in list(layer.named_parameters(recurse=False)):
                if empty.is_meta:
                    value = read(names[id(empty)], empty.shape).to(rank.device, rank.dtype, copy=True)
                    setattr(layer, own_name, nn.Parameter(value, requires_grad=False))

    adapter.rearrange(net)
    places = [(getattr(net, name), i) for name in adapter.block_lists for i in range(len(getattr(net, name)))]
    stage = cut(range(len(places)), rank.mesh.pipefusion.size)[rank.mesh.pipefusion.rank]
    for number, (blocks, index) in enumerate(places):
        if number not in stage:
            blocks[index] = None
            continue
        fill(blocks[index])
        tensor.split(blocks[index], adapter.tensor_plan, rank.mesh.tensor)
        for path, parts in adapter.fused.items():
            _fuse(blocks[index], path, parts)
    fill(net)
    return net  # buffers stay on the CPU: an adapter takes what it needs of them in `positions`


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


def _reader(model: Config, device: torch.device) -> Read:
    if model["checkpoint"] is None:
        return lambda name, shape: random_weight(name, shape, device)
    return _file_reader(checkpoint.folder(model["checkpoint"], model["revision"]) / "transformer")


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


def _file_reader(folder: Path) -> Read:
    whole = "diffusion_pytorch_model.safetensors"
    index = folder / f"{whole}.index.json"
    shards = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}

    def read(name: str, shape: torch.Size) -> Tensor:
        # Mapped, so that ranks share the page cache; and closed again, so that no rank keeps the pages.
        with safe_open(folder / shards.get(name, whole), "pt") as file:
            value = file.get_tensor(name)
        if value.shape != shape:
            raise ValueError(f"the checkpoint's {name} is {list(value.shape)}; its config says {list(shape)}")
        return value

    return read
