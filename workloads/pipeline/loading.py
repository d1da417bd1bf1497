"""This module builds a point's pipeline, from its checkpoint or with the user's factory."""

import inspect
from typing import Any

import diffusers
import torch

from workloads.config import ModelSpec
from workloads.pipeline import checkpoint
from workloads.spec import BadInput, locate


def class_of(model: ModelSpec) -> Any:
    kind = getattr(diffusers, model.name, None)
    if not isinstance(kind, type):
        raise BadInput(
            f"model.checkpoint={model.checkpoint} is a {model.name}, which diffusers "
            f"{diffusers.__version__} does not have; load it in a workload.factory"
        )
    return kind


def from_checkpoint(model: ModelSpec, dtype: torch.dtype) -> Any:
    """Return the pipeline on the CPU."""
    saved = checkpoint.read(model.checkpoint, model.revision)
    variant = checkpoint.variant(saved)
    absent = dict.fromkeys(saved.absent)  # diffusers would ask for those that are not optional
    return class_of(model).from_pretrained(saved.source.local, dtype=dtype, variant=variant, **absent)


def from_factory(path: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, bool]:
    """Return the pipeline, and whether the factory has placed its parts, as kind that names `device` does."""
    setting = f"workload.factory={path}"
    try:
        factory = locate(path.replace(":", "."))
        named = inspect.signature(factory).parameters
    except Exception as error:  # whatever the user's module raises
        raise BadInput(f"{setting} cannot be imported: {type(error).__name__}: {error}") from error
    offered = {"device": device, "dtype": dtype}
    try:
        pipe = factory(**{name: value for name, value in offered.items() if name in named})
    except Exception as error:
        raise BadInput(f"{setting} raised {type(error).__name__}: {error}") from error
    if not isinstance(pipe, diffusers.DiffusionPipeline):
        raise BadInput(f"{setting} returned {type(pipe).__name__}, not a diffusers pipeline")
    return pipe, "device" in named


def require_dtype(denoiser: torch.nn.Module, dtype: torch.dtype) -> None:
    """Raise `BadInput` unless the denoiser is in the row's `dtype`, which sets the row's tolerances.

    Casting the denoiser here would also cast what the user kept in float32 on purpose.
    """
    kinds = {weight.dtype for weight in denoiser.parameters()}
    found = min(kinds & {torch.float16, torch.bfloat16}, key=str, default=torch.float32)
    if found != dtype:
        ours, theirs = (str(kind).removeprefix("torch.") for kind in (dtype, found))
        raise BadInput(
            f"dtype={ours}, but the pipeline's denoiser is in {theirs}; "
            f"set dtype={theirs}, or give the factory a dtype argument"
        )
