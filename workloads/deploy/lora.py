"""This module handles LoRAs that stay attached to a transformer, so that users can scale or switch them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from diffusers.utils import scale_lora_layers, unscale_lora_layers
from torch import nn

from workloads.diffusion.diffusers_internals import has_lora


def how_to_fuse(pipe: Any) -> str:
    """Name the calls that fuse all of a pipeline's LoRAs. By default diffusers fuses only some parts'."""
    if isinstance(pipe, nn.Module) or not hasattr(pipe, "fuse_lora"):
        return "merge it into the weights and unload it"
    parts = [name for name, part in pipe.components.items() if has_lora(part)]
    return f"call fuse_lora(components={parts}) and unload_lora_weights()"


def state(net: Any) -> Hashable:
    """Return a value that changes whenever a LoRA is scaled, switched, fused or unloaded."""
    if not has_lora(net):
        return None
    states = [_layer_state(layer) for layer in net.modules() if hasattr(layer, "base_layer")]
    return tuple((value, len(list(run))) for value, run in groupby(states))


def _layer_state(layer: Any) -> Hashable:
    # Scaling and unscaling leaves rounding errors.
    scales = [(name, round(layer.scaling.get(name, 0), 9)) for name in layer.active_adapters]
    return *scales, *layer.merged_adapters, layer.disable_adapters


@contextmanager
def scaled(net: Any, scale: float) -> Iterator[None]:
    """Scale the attached LoRAs for the length of the block, as diffusers does with a call's `scale`."""
    if not has_lora(net):
        yield
        return
    scale_lora_layers(net, scale)
    try:
        yield
    finally:
        unscale_lora_layers(net, scale)
