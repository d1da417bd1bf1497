"""This module reads the tensors in one file of weights."""

import json
import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from workloads.diffusion.loading import parts
from workloads.diffusion.loading.lazy import Lazy

_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


def tensors(path: Path) -> dict[str, Lazy]:
    """Return a file's tensors, unread. Safetensors are not mapped, as that is slow on Lustre and NFS."""
    if path.suffix not in parts.SAFETENSORS:
        return {
            key: Lazy(x.shape, x.dtype, x.detach, frozenset([key])) for key, x in _unpickled(path).items()
        }
    found = {}
    with safe_open(path, "pt", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118
            entry = file.get_slice(key)
            shape, dtype = torch.Size(entry.get_shape()), _FLOATS.get(entry.get_dtype())
            ranged = partial(_read_range, path, key, dtype) if dtype else None
            found[key] = Lazy(
                shape, dtype or torch.int64, partial(_read, path, key), frozenset([key]), ranged
            )
    return found


def metadata(path: Path) -> dict[str, str]:
    if path.suffix not in parts.SAFETENSORS:
        return {}
    with safe_open(path, "pt", backend="pread") as file:
        return file.metadata() or {}


def _read(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(key)


def _read_range(path: Path, key: str, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    """Read a range of a flattened tensor. safetensors' unmapped reader would read the whole tensor."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        file.seek(header[key]["data_offsets"][0] + start * dtype.itemsize, 1)
        values = bytearray((stop - start) * dtype.itemsize)
        file.readinto(values)
    return torch.frombuffer(values, dtype=dtype)


def _unpickled(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a pickled state dict. It is mapped, because torch can only read it whole."""
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise parts.Incomplete(f"{path.name} holds more than tensors; save it as safetensors") from None
    while isinstance(state, dict) and "state_dict" in state:
        state = state["state_dict"]
    if not isinstance(state, dict):
        raise parts.Incomplete(f"{path.name} is not a state dict")
    return {key: x for key, x in state.items() if isinstance(x, Tensor)}
