"""This module validates the tensors that a program saved for the output check, and sets their tolerances."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from workloads.base import Wrong
from workloads.script.errors import ScriptError
from workloads.spec import MANY_PASSES


def tolerances(file: Path, asked: float | None) -> dict[str, float]:
    """Return the error allowed to each tensor, or nothing if there is no file.

    Integers and booleans must be equal. Any other tensor is allowed `asked`, or the default for its dtype.
    """
    if not file.exists():
        return {}
    try:
        tensors = load_file(file)
    except (OSError, SafetensorError) as error:
        raise ScriptError(f"the program's {file.name} is cut short or damaged: {error}") from None
    if not any(tensor.numel() for tensor in tensors.values()):
        raise Wrong(f"the program's {file.name} holds no tensors to check")
    found = {}
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise ScriptError(f"{name} in {file.name} is {dtype}, which is not compared; save it as float32")
        if tensor.is_floating_point() and not torch.isfinite(tensor).all():
            raise Wrong(f"{name} in {file.name} is not finite")
        allowed = MANY_PASSES.get(dtype, MANY_PASSES["float32"]) if asked is None else asked
        found[name] = allowed if tensor.is_floating_point() else 0.0
    return found
