"""This module keeps a pipeline's text and image encoders in host memory, with diffusers' group offloading."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from workloads.diffusion import diffusers_internals
from workloads.memory import trim_heap
from workloads.offloading.host import HostMemory, Region

_BATCH = 16  # weights


def keep_off_gpu(pipe: Any, memory: HostMemory) -> None:
    """Let the pipeline's encoders bring only one layer at a time to the GPU, from now on."""
    for encoder in encoders_of(pipe):
        is_placed = diffusers_internals.has_accelerate_hook(encoder) or getattr(
            encoder, "is_quantized", False
        )
        if is_placed or any(map(diffusers_internals.hooks, encoder.modules())):
            continue  # the user has arranged its memory already
        # Fusing a LoRA adds to the weights in place, which every rank would do to the node's one copy.
        store = HostMemory.unshared() if diffusers_internals.has_lora(encoder) else memory
        encoder.to = partial(_move, encoder, store)
        encoder.to(next(encoder.parameters()).device)


def encoders_of(pipe: Any) -> Iterator[Any]:
    """Yield the text and image encoders. A transformer that stands for a pipeline has none."""
    for name, part in getattr(pipe, "components", {}).items():
        if "encoder" in name and isinstance(part, nn.Module):
            yield part


def _move(encoder: Any, memory: HostMemory, *args: Any, **kwargs: Any) -> Any:
    """Act as the encoder's `to`, except that a GPU is only where its layers will run."""
    weight = next(encoder.parameters())
    target = weight.new_empty(0).to(*args, **kwargs)
    if not target.is_cuda:
        return type(encoder).to(encoder, *args, **kwargs)
    del encoder.to  # from here on, diffusers leaves it where it is
    if target.dtype != weight.dtype:
        encoder.to(target.dtype)
    encoder.host_regions = [_pinned(weights, memory) for weights in _batches(encoder)]
    # `low_cpu_mem_usage` makes diffusers read the weights where they are, and never copy them back.
    apply_group_offloading(encoder, target.device, offload_type="leaf_level", low_cpu_mem_usage=True)
    return encoder


def _batches(encoder: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Yield the encoder's plain weights in batches of one dtype, as each region holds a file open."""
    plain = [weight for weight in encoder.parameters() if type(weight) is nn.Parameter]
    for dtype in dict.fromkeys(weight.dtype for weight in plain):
        alike = [weight for weight in plain if weight.dtype == dtype]
        for start in range(0, len(alike), _BATCH):
            yield alike[start : start + _BATCH]


def _pinned(weights: list[nn.Parameter], memory: HostMemory) -> Region:
    """Move these weights into pinned memory, from where they reach a GPU six times as fast."""
    region = memory.store(torch.cat([weight.detach().flatten().cpu() for weight in weights]))
    region.pin()
    for weight, part in zip(weights, region.tensor.split([x.numel() for x in weights]), strict=True):
        weight.data = part.view(weight.shape)
    trim_heap()
    return region
