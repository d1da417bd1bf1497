"""This module reads a model's stored weights one tensor at a time, from a folder or from a single file.

It converts original tensor names to diffusers', and folds the scales of float8 weights into them.
"""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from results.store.records import one_line
from workloads.diffusion.loading import files, lazy, parts
from workloads.diffusion.loading.configs import QUANTIZED
from workloads.diffusion.loading.lazy import Lazy
from workloads.diffusion.loading.parts import Incomplete, Mismatch

# What the attention layers of early VAEs were called.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.attentions\.\d\.)({'|'.join(_RENAMED)})(?=\.)")

_PREFIX = "model.diffusion_model."
# What a file of a whole pipeline holds besides its transformer.
_OTHER_PARTS = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.")

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # each multiplies, whatever its name
# For engines that multiply in float8. They say nothing of the weights' values.
_FOR_ACTIVATIONS = ("input_scale", "scale_input", "comfy_quant")
_MARKER = "scaled_fp8"


class Stored:
    """Stored holds the unread weights of a folder or a single file, under the names that `net` uses."""

    def __init__(self, folder: Path, net: Any = None) -> None:
        self.folder, self.single = folder, folder.is_file()
        self._where = folder.name if self.single else f"{folder.name}/"
        paths = [folder] if self.single else parts.whole_weights(folder).files(folder)
        found = {key: x for path in paths for key, x in files.tensors(path).items()}
        self._require_no_lora(found)
        found = with_scales(transformer_of(found) if self.single else found)
        if self.single:
            found = renamed(found, net)
        self.tensors = {_OLD_NAME.sub(lambda old: _RENAMED[old[0]], key): x for key, x in found.items()}
        self.shapes = {name: list(x.shape) for name, x in self.tensors.items()}

    def _require_no_lora(self, names: Iterable[str]) -> None:
        """Refuse weights that hold a LoRA. They do not record its alpha, nor whether it was fused already."""
        if any(".base_layer." in name for name in names):
            raise Incomplete(
                f"{self._where} was saved with a LoRA attached; call fuse_lora() and unload_lora_weights() "
                "before save_pretrained(), or save the LoRA alone and give it as model.lora"
            )
        if self.single and any(re.search(r"\.lora_(A|down)\.", name) for name in names):
            raise Incomplete(f"{self._where} is a LoRA; give it as model.lora")

    def require(self, name: str, shape: torch.Size) -> None:
        if name not in self.shapes:
            raise Mismatch(f"{self._where} has no tensor {name}")
        if name.endswith("weight") and not self.tensors[name].dtype.is_floating_point:
            raise Incomplete(f"{name} in {self._where} is quantized; {QUANTIZED}")
        if self.shapes[name] != list(shape):
            found = f"{name} in {self._where} is {self.shapes[name]}"
            raise Mismatch(f"{found}, but its config says {list(shape)}")

    def require_read(self, unread: Iterable[str], net: Any) -> None:
        """Refuse a tensor that would change one of `net`'s weights, such as an unknown kind of scale.

        In a single file, refuse any further layer too: it shows that the config is another model's.
        """
        layers = tuple(name.removesuffix("weight") for name in net.state_dict() if name.endswith(".weight"))
        for name in sorted(unread):
            fault = f"{self._where} has {name}, which {type(net).__name__} does not read"
            if name.startswith(layers):
                raise Incomplete(f"{fault}; {QUANTIZED}")
            if self.single and name.endswith(".weight"):
                raise Mismatch(fault)

    def __call__(self, name: str, shape: torch.Size) -> Tensor:
        self.require(name, shape)
        return self.tensors[name].read()


def transformer_of(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """Return the transformer's tensors from a single file, which may hold a whole pipeline."""
    return {key.removeprefix(_PREFIX): x for key, x in stored.items() if not key.startswith(_OTHER_PARTS)}


def renamed(stored: dict[str, Lazy], net: Any) -> dict[str, Lazy]:
    """Return the tensors as `net` names them, by `from_single_file`'s converter."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    kind, names = type(net).__name__, net.state_dict().keys()
    if kind not in SINGLE_FILE_LOADABLE_CLASSES or names <= stored.keys():
        return stored
    converter = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
    known = len(stored.keys() & names)
    try:
        converted = lazy.convert(partial(converter, config=dict(net.config)), stored)
    except Exception as error:  # a converter may raise anything on another architecture
        if 2 * known > min(len(names), len(stored)):  # it has diffusers' names, and lacks some tensors
            return stored
        why = f"no tensor {error.args[0]}" if isinstance(error, KeyError) else one_line(str(error), 80)
        raise Mismatch(f"diffusers cannot read it as a {kind} ({why})") from None
    return converted if len(converted.keys() & names) > known else stored


def with_scales(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """Return the tensors with each scale folded into its weight. Other quantized formats are not changed."""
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
    """Return the number of scales along each dimension. A weight has one, one a row, or one a block."""
    counts = [1] * len(weight) if scale.numel() == 1 else [*scale, *[1] * (len(weight) - len(scale))]
    if len(counts) != len(weight) or any(not n or size % n for size, n in zip(weight, counts, strict=True)):
        raise Incomplete(f"{key} is {list(scale)}, which does not divide its weight of {list(weight)}")
    return counts


def _scaled(weight: Lazy, scale: Lazy, counts: list[int]) -> Tensor:
    """Read a weight and multiply each of its blocks by that block's scale."""
    blocks = [side for n, size in zip(counts, weight.shape, strict=True) for side in (n, size // n)]
    factors = scale.read().float().reshape([side for n in counts for side in (n, 1)])
    return (weight.read().float().reshape(blocks) * factors).reshape(weight.shape)
