"""This module makes the keys of `model` give way to the configs that come with a checkpoint's weights."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from launcher.config.overrides import values_by_key
from workloads.diffusion.loading import transformer_from
from workloads.spec import BadInput

SOURCES = ("model.checkpoint", transformer_from.KEY)  # the keys that name real weights


def names_weights(overrides: Sequence[Override]) -> bool:
    """Return whether the overrides name a checkpoint or a transformer to load."""
    values = values_by_key(overrides)
    return any(values.get(key) is not None for key in SOURCES)


def defer_to_weights(model: DictConfig, overrides: Sequence[Override]) -> None:
    """Raise `BadInput` for an override of a config that the model's weights fix."""
    if model.checkpoint is not None:
        _defer_to_checkpoint(model, overrides)
    elif model.transformer_from is not None:
        _defer_to_transformer(model.transformer_from, overrides)


def _defer_to_checkpoint(model: DictConfig, overrides: Sequence[Override]) -> None:
    """Keep only the overridden keys in `model.scheduler`. They are later applied over the checkpoint's."""
    kept = set()
    for override in overrides:
        for key in values_by_key([override]):
            if f"{key}.".startswith(("model.transformer.", "model.vae.", "model.pipeline.")):
                raise BadInput(f"{key} cannot be changed with model.checkpoint, whose weights fix it")
            if f"{key}.".startswith("model.scheduler."):
                if override.is_delete():
                    raise BadInput(f"{key} cannot be removed from a checkpoint's config; give it a value")
                kept.add(key.removeprefix("model.scheduler."))
    scheduler: Any = OmegaConf.to_container(model.scheduler)
    model.scheduler = {key: value for key, value in scheduler.items() if key in kept}


def _defer_to_transformer(source: str, overrides: Sequence[Override]) -> None:
    # A folder has a config. A single file has none, so `model.transformer` may describe it.
    for key in values_by_key(overrides):
        if f"{key}.".startswith("model.transformer.") and not transformer_from.is_single_file(source):
            raise BadInput(f"{key} cannot be changed with {transformer_from.KEY}, whose config fixes it")
