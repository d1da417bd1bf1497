"""This module implements GPT-2 with a static KV cache, so that a CUDA graph can replay the decode step."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from parallel import tensor
from parallel.comm import Group
from workloads.generate import checkpoint
from workloads.spec import Config

_TENSOR_PLAN: tensor.Plan = {
    "attn.c_attn": tensor.Column(),
    "attn.c_proj": tensor.Row(),
    "mlp.c_fc": tensor.Column(),
    "mlp.c_proj": tensor.Row(),
}

Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each [batch, head, position, size]


class GPT2(nn.Module):
    """This is GPT-2 with a static KV cache. Its modules have the names that checkpoints use."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config["n_embd"]
        self.head_size = width // config["n_head"]
        self.wte = nn.Linear(width, config["vocab_size"], bias=False)  # its rows are also the embeddings
        self.wpe = nn.Linear(width, config["n_positions"], bias=False)
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width, config["layer_norm_epsilon"])
        tied = config["tie_word_embeddings"]
        self.lm_head = self.wte if tied else nn.Linear(width, config["vocab_size"], bias=False)

    def forward(
        self, ids: Tensor, positions: Tensor, caches: list[Cache], blocks: Sequence[Callable[..., Tensor]]
    ) -> Tensor:
        """Return the logits of the token after `ids`. `blocks` is `self.h` or its compiled form."""
        x = F.embedding(ids, self.wte.weight) + F.embedding(positions, self.wpe.weight)
        future = torch.arange(caches[0][0].shape[2], device=x.device) > positions[:, None]
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, positions, future, *cache)
        return self.lm_head(self.ln_f(x[:, -1]))

    def new_caches(self, batch: int, length: int) -> list[Cache]:
        """Allocate each block's keys and values, for the heads that this rank holds.

        They start as zeros, because masking cannot hide a NaN in uninitialized memory.
        """
        qkv = self.h[0].get_parameter("attn.c_attn.weight")
        shape = batch, len(qkv) // (3 * self.head_size), length, self.head_size
        return [(qkv.new_zeros(shape), qkv.new_zeros(shape)) for _ in self.h]


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner, eps = config["n_embd"], config["n_inner"], config["layer_norm_epsilon"]
        self.head_size = width // config["n_head"]
        self.gelu = checkpoint.ACTIVATIONS[config["activation_function"]]
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)})

    def forward(self, x: Tensor, positions: Tensor, future: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        qkv = self.attn["c_attn"](self.ln_1(x)).unflatten(-1, (-1, 3, self.head_size))
        q, k, v = qkv.permute(3, 0, 2, 1, 4)
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        # The fused kernels are built for many queries, and decoding has one.
        weights = (q @ keys.mT).masked_fill(future, -math.inf).softmax(-1)
        x = x + self.attn["c_proj"]((weights @ values).transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate=self.gelu))


def flops(config: Config, prompt: int, new: int) -> int:
    """Return the FLOPs of generating one text, counting matrix products and attention."""
    width, read = config["n_embd"], prompt + new - 1
    block = read * (4 * width**2 + 2 * width * config["n_inner"]) + width * read * (read + 1)
    return 2 * (config["n_layer"] * block + new * width * config["vocab_size"])


def load(where: Path, group: Group, device: torch.device, dtype: torch.dtype) -> GPT2:
    """Load GPT-2 with this rank's tensor-parallel slice of each block. The embeddings are not split."""
    config = checkpoint.read_config(where)
    with torch.device("meta"):
        model = GPT2(config)
    stored: dict[str, tuple[Any, str]] = {}
    for path in checkpoint.weight_files(where):
        file = safe_open(path, "pt", backend="pread")
        stored |= {key.removeprefix("transformer."): (file, key) for key in file.keys()}  # noqa: SIM118

    def fill(module: nn.Module, prefix: str) -> None:
        for name, empty in list(module.named_parameters(prefix)):
            if not empty.is_meta:
                continue
            if name not in stored:
                raise ValueError(f"the checkpoint has no {name}")
            file, key = stored[name]
            value = _rearranged(name, file.get_tensor(key), config)
            if value.shape != empty.shape:
                raise ValueError(f"the checkpoint's {name} does not have the shape that its config gives")
            value = value.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))

    for index, block in enumerate(model.h):
        fill(block, f"h.{index}")
        tensor.split(block, _TENSOR_PLAN, group)
    fill(model, "")
    return model


def _rearranged(name: str, value: Tensor, config: Config) -> Tensor:
    """Convert a tensor from the checkpoint's layout to the one that `Block` expects."""
    if ".c_" in name and name.endswith("weight"):
        value = value.T
    if ".c_attn." not in name:
        return value
    # Group q, k and v by head, so that a column split takes whole heads. Fold attention's scale into q.
    q, k, v = value.float().unflatten(0, (3, config["n_head"], -1))
    scale = 1 / math.sqrt(q.shape[1]) if config["scale_attn_weights"] else 1.0
    if config["scale_attn_by_inverse_layer_idx"]:
        scale /= int(name.split(".")[1]) + 1
    return torch.stack([q * scale, k, v], dim=1).flatten(0, 2)
