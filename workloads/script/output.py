"""The tensors that a program saved for the output check."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from workloads.base import Wrong
from workloads.script.errors import ScriptError
from workloads.spec import MANY_PASSES


def tolerances(file: Path, asked: float | None) -> dict[str, float]:
    """The error allowed to each tensor: `asked`, or else by its dtype. Empty if there is no file."""
    try:
        tensors = load_file(file) if file.exists() else {}
    except (OSError, SafetensorError) as error:
        raise ScriptError(f"the program's {file.name} is cut short or damaged: {error}") from None
    found = {}
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise ScriptError(f"{name} in {file.name} is {dtype}, which is not compared; save it as float32")
        if tensor.is_floating_point() and not torch.isfinite(tensor).all():
            raise Wrong(f"{name} in {file.name} is not finite")
        found[name] = MANY_PASSES.get(dtype, MANY_PASSES["float32"]) if asked is None else asked
    return found
