"""This module builds a transformer or a VAE without weights, and then loads them one module at a time."""

import math
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from results.store.records import one_line
from workloads import seeded
from workloads.config import ModelSpec
from workloads.diffusion import diffusers_internals, experts, fingerprint
from workloads.diffusion.loading import (
    checkpoint,
    lora_files,
    position_table,
    shipped,
    text_encoders,
    transformer_from,
)
from workloads.diffusion.loading.lora import Loras
from workloads.diffusion.loading.parts import Mismatch
from workloads.diffusion.loading.stored import Stored
from workloads.spec import BadInput, Config

Read = Callable[[str, torch.Size], Tensor]


def build(config: Config) -> Any:
    """Build the diffusers object that a config with a `_class_name` describes."""
    return getattr(diffusers, config["_class_name"]).from_config(config)


def load_whole(model: ModelSpec, device: torch.device, dtype: torch.dtype, part: str = experts.FIRST) -> Any:
    """Return the whole transformer as diffusers builds it, with the weights that a sweep gives it."""
    net = empty(model.transformer)
    materialiser(net, model, part, device, dtype)(net)
    return net


def load_vae(model: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the VAE without its encoder."""
    vae = _decoder(empty(model.vae))
    materialiser(vae, model, "vae", device, dtype)(vae)
    return vae.to(device)


def materialiser(
    net: Any, model: ModelSpec, part: str, device: torch.device, dtype: torch.dtype
) -> Callable[[nn.Module], None]:
    """Return a function that loads the missing weights of any module of `net`, with the LoRAs added.

    It keeps a sample of each weight in `net.weight_samples`, before the weight is split or fused.
    """
    names = {parameter: name for name, parameter in net.named_parameters()}
    in_float32 = diffusers_internals.float32_modules(net)
    changes = Loras(model, part).changes(part, net) if part in lora_files.KEYS else {}
    path = _path(model, part)
    stored = Stored(path, net) if path else None
    salt = part if part == experts.SECOND else ""
    read: Read = stored or (lambda name, shape: random_weight(salt + name, shape, device))
    if position_table.is_in(_config(model, part)):
        table = stored.tensors[position_table.NAME] if stored else None
        position_table.crop_on_demand(net.pos_embed, table, device)
    for name, buffer in net.named_buffers():
        if stored and name in net.state_dict():
            buffer.copy_(read(name, buffer.shape))

    net.weight_samples = {}

    def materialise(module: nn.Module) -> None:
        for layer in module.modules():
            for local_name, placeholder in list(layer.named_parameters(recurse=False)):
                if name := names.pop(placeholder, None):
                    value = read(name, placeholder.shape)
                    for change in changes.pop(name, ()):
                        value = change.added_to(value.to(device))
                    kind = torch.float32 if in_float32.intersection(name.split(".")) else dtype
                    value = value.to(device, kind, copy=True)
                    if not value.is_meta:
                        net.weight_samples[name] = fingerprint.sample_of(value)
                    setattr(layer, local_name, nn.Parameter(value, requires_grad=False))

    return materialise


def check(model: ModelSpec, part: str) -> None:
    """Raise `BadInput` unless a part's stored weights and LoRAs fit the model that its config describes."""
    path = _path(model, part)
    if part == "transformer" and model.transformer_from:
        key = "transformer_from"
    else:
        key = "checkpoint" if model.checkpoint else "name"
    setting = f"model.{key}={model[key]}"
    try:
        build(model.scheduler)
        with torch.device("meta"):
            net = build(_config(model, part))
        if path:
            _compare(Stored(path, net), net, part, setting)
        if part in lora_files.KEYS:
            loras = Loras(model, part)
            for changed in sorted(loras.parts):
                loras.changes(changed, net if changed == part else text_encoders.empty(model, changed))
            for warning in loras.warnings + lora_files.one_sided(model):
                _note(warning)
    except BadInput:
        raise
    except Exception as fault:  # whatever it is, every rank would meet it too
        reason = one_line(str(fault), 300)
        if isinstance(fault, Mismatch) and path and path.is_file():
            reason += (
                "; a single file has no config, so give the model.checkpoint that it was made from, "
                "or the model= and model.transformer.* that fit"
            )
        raise BadInput(f"{setting} does not load: {reason}") from None


def _compare(stored: Stored, net: Any, part: str, setting: str) -> None:
    known = net.state_dict().keys() | dict(net.named_buffers()).keys()
    for name, placeholder in (_decoder(net) if part == "vae" else net).state_dict().items():
        stored.require(name, placeholder.shape)
    ignored = diffusers_internals.ignored_tensors(net)
    unread = [name for name in stored.shapes.keys() - known if not any(re.search(p, name) for p in ignored)]
    stored.require_read(unread, net)
    if unread:  # diffusers goes on too: models have been published with such tensors
        listed = one_line(", ".join(sorted(unread)), 200)
        _note(f"{setting}: its {part} has no use for {len(unread)} of the stored tensors: {listed}")


@cache
def _note(text: str) -> None:
    """Print a note once, however many points share the weights."""
    print(f"note: {text}", file=sys.stderr)


def _config(model: ModelSpec, part: str) -> Config:
    return model.vae if part == "vae" else model.transformer


def _path(model: ModelSpec, part: str) -> Path | None:
    """Return the path of a part's weights, or None if they are random."""
    if part == "transformer" and model.transformer_from:
        return transformer_from.path(model)
    if model.checkpoint is not None:
        return checkpoint.folder(model) / part
    return shipped.FOLDER / part if model.trained else None


def empty(config: Config) -> Any:
    """Build a module without weights. Its buffers are computed, unless they are a table of positions."""
    with torch.device("meta") if position_table.is_in(config) else init_empty_weights(include_buffers=False):
        return build(config).eval()


def _decoder(vae: Any) -> Any:
    vae.encoder, vae.quant_conv = nn.Identity(), None  # some look into their encoder as they decode
    return vae


def random_weight(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Return a seeded weight that is large enough for broken attention to show in the output."""
    values = seeded.uniform(name, shape, device)
    if name.endswith("bias"):
        return values * 0.1
    if not name.endswith("weight"):  # a table of shifts, scales and gates
        return values * 0.3
    if len(shape) == 1:  # a norm's gain
        return values * 0.1 + 1
    gain = 1.5 if name.endswith(("to_q.weight", "to_k.weight")) else 1.0  # attention far from uniform
    return values * (gain / math.sqrt(shape[1:].numel()))
