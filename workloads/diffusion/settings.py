"""This module refuses a key in a model's diffusers configs that diffusers would silently ignore.

Keys that the built-in models set are trusted, so the planner imports diffusers only to check a new key.
"""

import difflib
import inspect
from functools import cache
from typing import Any

from workloads.config import ModelSpec
from workloads.diffusion.catalog import shipped_models
from workloads.spec import BadInput


def require_known(model: ModelSpec) -> None:
    """Check `model.transformer`, `.vae` and `.pipeline`, before a checkpoint's configs take their place."""
    if not shipped_settings(model.adapter, "transformer"):
        return  # a user's adapter may read further keys
    for part in ("transformer", "vae", "pipeline"):
        given = model.get(part) or {}
        trusted = dict(shipped_settings(model.adapter, part))
        for key in given:
            if key in trusted or key.startswith("_"):
                continue
            classes = model.pipelines if part == "pipeline" else [str(given.get("_class_name"))]
            arguments = [argument for name in classes for argument in _arguments(part, name)]
            if key not in arguments:
                hint = did_you_mean(key, arguments)
                raise BadInput(f"model.{part}.{key} is not an argument of {classes[0]}{hint}")


@cache
def shipped_settings(adapter: str, part: str) -> list[tuple[str, Any]]:
    """Return what an adapter's built-in model and its variants, such as the mini one, set for a part."""
    configs = (model.get(part) or {} for model in shipped_models().values() if model.adapter == adapter)
    return [setting for config in configs for setting in config.items()]


@cache
def _arguments(part: str, name: str) -> list[str]:
    import diffusers

    if not hasattr(diffusers, name):
        raise BadInput(f"model.{part} names {name}, which is no class of diffusers")
    return list(inspect.signature(getattr(diffusers, name)).parameters)


def did_you_mean(word: str, known: list[str]) -> str:
    """Return the end of a message that suggests the nearest known name, if one is near."""

    def stem(name: str) -> str:
        return name.lower().removesuffix("scheduler")

    by_stem = {stem(name): name for name in known}
    close = difflib.get_close_matches(stem(word), by_stem, 1, cutoff=0.45)
    return f"; did you mean {by_stem[close[0]]}?" if close else ""
