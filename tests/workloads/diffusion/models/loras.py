"""LoRA files as trainers write them, with factors large enough to show."""

import torch
from safetensors.torch import save_file
from torch import nn


def pair(name, inputs, outputs, rank=2, ends=("lora_A", "lora_B"), alpha=None):
    tensors = {
        f"{name}.{ends[0]}.weight": torch.randn(rank, inputs) * inputs**-0.5,
        f"{name}.{ends[1]}.weight": torch.randn(outputs, rank) * 0.2,
    }
    return tensors if alpha is None else tensors | {f"{name}.alpha": torch.tensor(float(alpha))}


def kohya(name, inputs, outputs, alpha=3):
    return pair(name, inputs, outputs, ends=("lora_down", "lora_up"), alpha=alpha)


def everywhere(net, prefix="transformer."):
    """In diffusers' format: every linear layer, at ranks 2 to 4."""
    linear = [(name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear)]
    tensors = {}
    for number, (name, layer) in enumerate(linear):
        tensors |= pair(prefix + name, layer.in_features, layer.out_features, rank=2 + number % 3)
    return tensors


def save(path, tensors):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".bin":
        torch.save(tensors, path)
    else:
        save_file(tensors, path)
    return path
