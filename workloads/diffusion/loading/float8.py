"""Weights stored as float8, each with a scale."""

from functools import partial

import torch
from torch import Tensor

from workloads.diffusion.loading.lazy import Lazy
from workloads.diffusion.loading.parts import Incomplete

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # each multiplies, whatever its name
# For engines that multiply in float8. They say nothing of the weights' values.
_FOR_ACTIVATIONS = ("input_scale", "scale_input", "comfy_quant")
_MARKER = "scaled_fp8"


def with_scales(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """The tensors with each scale folded into its weight. Other quantized formats are left as they are."""
    stored = dict(stored)
    for name in [name for name in stored if name.endswith(".weight")]:
        layer, weight = name.removesuffix("weight"), stored[name]
        key = next((layer + key for key in _SCALES if layer + key in stored), None)
        if key and weight.dtype.is_floating_point and stored[key].dtype.is_floating_point:
            scale = stored.pop(key)
            read = partial(_scaled, weight, scale, _blocks(key, weight.shape, scale.shape))
            stored[name] = Lazy(weight.shape, torch.float32, read, weight.sources)
            stored.pop(_MARKER, None)
            for unused in _FOR_ACTIVATIONS:
                stored.pop(layer + unused, None)
    return stored


def _blocks(key: str, weight: torch.Size, scale: torch.Size) -> list[int]:
    """How many scales there are along each dimension: one in all, one a row, or one a block."""
    counts = [1] * len(weight) if scale.numel() == 1 else [*scale, *[1] * (len(weight) - len(scale))]
    if len(counts) != len(weight) or any(not n or size % n for size, n in zip(weight, counts, strict=True)):
        raise Incomplete(f"{key} is {list(scale)}, which does not divide its weight of {list(weight)}")
    return counts


def _scaled(weight: Lazy, scale: Lazy, counts: list[int]) -> Tensor:
    """Each dimension is split in two: which block, and where in it."""
    blocks = [side for n, size in zip(counts, weight.shape, strict=True) for side in (n, size // n)]
    factors = scale.read().float().reshape([side for n in counts for side in (n, 1)])
    return (weight.read().float().reshape(blocks) * factors).reshape(weight.shape)
