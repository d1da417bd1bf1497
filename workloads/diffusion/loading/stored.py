"""A model's weights on disk, read a tensor at a time."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workloads.diffusion.loading import files, float8, parts, single_file
from workloads.diffusion.loading.configs import QUANTIZED
from workloads.diffusion.loading.parts import Mismatch

# What the attention layers of early VAEs were called.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.attentions\.\d\.)({'|'.join(_RENAMED)})(?=\.)")


class Stored:
    """The weights in a part's folder, or in a single file, whose names are converted to those of `net`."""

    def __init__(self, folder: Path, net: Any = None) -> None:
        self.folder, self.single = folder, folder.is_file()
        self._where = folder.name if self.single else f"{folder.name}/"
        paths = [folder] if self.single else parts.whole_weights(folder).files(folder)
        found = {key: x for path in paths for key, x in files.tensors(path).items()}
        self._require_no_lora(found)
        if self.single:
            found = single_file.renamed(float8.with_scales(single_file.transformer_of(found)), net)
        else:
            found = float8.with_scales(found)
        self.tensors = {_OLD_NAME.sub(lambda old: _RENAMED[old[0]], key): x for key, x in found.items()}
        self.shapes = {name: list(x.shape) for name, x in self.tensors.items()}

    def _require_no_lora(self, names: Iterable[str]) -> None:
        """Its alpha is not saved with it, nor whether it has been fused already."""
        if any(".base_layer." in name for name in names):
            raise parts.Incomplete(
                f"{self._where} was saved with a LoRA attached; call fuse_lora() and unload_lora_weights() "
                "before save_pretrained(), or save the LoRA alone and give it as model.lora"
            )
        if self.single and any(re.search(r"\.lora_(A|down)\.", name) for name in names):
            raise parts.Incomplete(f"{self._where} is a LoRA; give it as model.lora")

    def require(self, name: str, shape: torch.Size) -> None:
        if name not in self.shapes:
            raise Mismatch(f"{self._where} has no tensor {name}")
        if name.endswith("weight") and not self.tensors[name].dtype.is_floating_point:
            raise parts.Incomplete(f"{name} in {self._where} is quantized; {QUANTIZED}")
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
                raise parts.Incomplete(f"{fault}; {QUANTIZED}")
            if self.single and name.endswith(".weight"):
                raise Mismatch(fault)

    def __call__(self, name: str, shape: torch.Size) -> Tensor:
        self.require(name, shape)
        return self.tensors[name].read()
