"""This module fingerprints a transformer's weights, so that a recipe can tell them from other weights.

A hash would not do: a LoRA that diffusers fuses is rounded differently from one that a sweep fuses. So the
fingerprint is a few random projections of a sample of each tensor, and near weights get near numbers.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SAMPLE = 16  # values of each tensor
_NUMBERS = 8
_COPIES = {"to_qkv", "to_kv", "to_added_qkv", "to_added_kv"}  # made by diffusers' `fuse_qkv_projections`

Samples = dict[str, Tensor]  # by the name of the parameter


def sample_of(weight: Tensor) -> Tensor:
    """Return a copy of a weight's first few values, on the CPU."""
    return weight.detach().flatten()[:_SAMPLE].to("cpu", copy=True)


@torch.no_grad()
def samples_of(net: nn.Module) -> Samples:
    """Return a sample of each weight of a diffusers model, with any attached LoRA added to it."""
    samples = {}
    for name, weight in net.named_parameters():
        is_plain = type(weight) is nn.Parameter and not weight.is_meta  # neither quantized nor offloaded
        if not is_plain or ".lora_" in name:
            continue
        layer, _, kind = name.partition(".base_layer.")
        if kind == "weight":
            samples[f"{layer}.weight"] = sample_of(_with_loras(weight, net.get_submodule(layer)))
        else:
            samples[name.replace(".base_layer.", ".")] = sample_of(weight)
    return samples


def _with_loras(weight: Tensor, layer: Any) -> Tensor:
    first_rows = weight[:_SAMPLE].float()
    for adapter in layer.active_adapters:
        if adapter in getattr(layer, "lora_A", ()) and not (layer.merged or layer.disable_adapters):
            first_rows = first_rows + layer.get_delta_weight(adapter)[:_SAMPLE]
    return first_rows.to(weight.dtype)


def of(transformers: Mapping[str, Samples], dtype: torch.dtype) -> str:
    """Return the fingerprint of a pipeline's transformers, given by their names, as they are in `dtype`."""
    projections = []
    for part, samples in transformers.items():
        for name, sample in samples.items():
            if not _COPIES.intersection(name.split(".")):
                projections.append(_project(f"{part}.{name}", sample.to(dtype).double().numpy()))
    total = sum(projections, np.zeros(_NUMBERS)) / math.sqrt(len(projections) or 1)
    return "w:" + ",".join(f"{number:.6f}" for number in total)


def _project(name: str, values: np.ndarray) -> np.ndarray:
    # Each tensor gives its direction and its scale, so that small weights count as much as large ones.
    values = np.nan_to_num(values, posinf=0, neginf=0)
    norm = np.linalg.norm(values) or 1.0
    features = np.append(values / norm, math.log(norm))
    random_bytes = hashlib.shake_128(name.encode()).digest(_NUMBERS * len(features))
    signs = np.where(np.frombuffer(random_bytes, np.uint8) % 2, 1.0, -1.0)
    return signs.reshape(_NUMBERS, -1) @ features


def distance(ours: str, theirs: str) -> float:
    """Return roughly the relative difference of the weights behind two fingerprints, or inf if unreadable."""
    try:
        first, second = (np.array(text.removeprefix("w:").split(","), float) for text in (ours, theirs))
        return float(np.sqrt(np.mean((first - second) ** 2)))
    except ValueError:
        return math.inf
