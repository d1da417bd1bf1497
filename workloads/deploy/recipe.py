"""This module defines recipe.yaml, which `tune` writes and `parallelize` reads. It does not import torch."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from workloads.spec import BadInput


class Weights(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Weights identify the model that a recipe was tuned for."""

    name: str  # as in the column `weights`, for messages
    checkpoint: str | None = None  # a folder or a hub id
    revision: str | None = None
    transformer_from: str | None = None
    loras: list[str] = []
    transformer: dict[str, Any] = {}  # diffusers' config, with `_class_name`. Empty for workload=pipeline
    fingerprint: str | None = None  # as in the column `weights_fingerprint`


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A Recipe says how to run the winner of `tune`, and what was measured for it."""

    format: Literal[1]
    sweep: str  # the folder that holds the winner's row
    point: str
    measured: bool  # False if the winner's layout was only forecast
    checked: bool = True  # False if there was nothing to compare the winner's output with
    ranks: Annotated[int, msgspec.Meta(ge=1)]
    device: str  # as in the column `device`
    dtype: str
    overrides: list[str]  # the keys that `tune` chose, as KEY=VALUE
    given: list[str] = []  # the command's other keys. With `overrides`, they run the winner again
    weights: Weights | None = None
    # The keyword arguments of `parallelize`, with `adapter` as a class path. None if it cannot run the row.
    parallelize: dict[str, Any] | None = None
    # The arguments of the pipeline's call, such as its size and its steps, without the prompts.
    call: dict[str, Any] = {}
    scheduler: dict[str, Any] = {}  # diffusers' config, with `_class_name`. Empty for workload=pipeline
    vae_tile: int | None = None  # as `workload.vae_tile`
    figures: dict[str, float] = {}  # by column
    limits: list[str] = []  # in words, for the reader


def read(path: str | os.PathLike[str]) -> Recipe:
    """Return the recipe in a file. Raise `BadInput` if the file cannot be read or holds no recipe."""
    try:
        return msgspec.yaml.decode(Path(path).expanduser().read_bytes(), type=Recipe)
    except OSError as error:
        raise BadInput(f"the recipe {path} cannot be read: {error.strerror}") from None
    except msgspec.DecodeError as error:
        reason = " ".join(str(error).split())
        raise BadInput(f"{path} is not a recipe that `shardsweep tune` wrote: {reason}") from None


def encode(recipe: Recipe) -> bytes:
    """Return the contents of a recipe's file."""
    return msgspec.yaml.encode(recipe)
