"""A model's weights on disk, read a tensor at a time."""

import re
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from workloads.diffusion import parts

# What the attention layers of early VAEs were called.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.attentions\.\d\.)({'|'.join(_RENAMED)})(?=\.)")


class Stored:
    """Files are mapped, so the ranks of a machine share one copy in its page cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, list[int]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in parts.whole_weights(folder).files(folder):
            for key, shape in self._open(path).items():
                name = _OLD_NAME.sub(lambda old: _RENAMED[old[0]], key)
                self.shapes[name], self._places[name] = shape, (path, key)

    def _open(self, path: Path) -> dict[str, list[int]]:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        self._pickled |= tensors
        return {key: list(tensor.shape) for key, tensor in tensors.items()}

    def require(self, name: str, shape: torch.Size) -> None:
        if name not in self.shapes:
            raise parts.Incomplete(f"{self.folder.name}/ has no tensor {name}")
        if self.shapes[name] != list(shape):
            found = f"{name} in {self.folder.name}/ is {self.shapes[name]}"
            raise parts.Incomplete(f"{found}, but its config says {list(shape)}")

    def __call__(self, name: str, shape: torch.Size) -> Tensor:
        self.require(name, shape)
        path, key = self._places[name]
        if key in self._pickled:
            return self._pickled[key]
        with safe_open(path, "pt") as file:  # closed again, so that no rank keeps the pages
            return file.get_tensor(key)
