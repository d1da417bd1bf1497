"""The seam between a recipe and the engines. Each is a module of `engines/` with a `NAME` and a `write`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import msgspec

from launcher.export.recipe import Recipe
from parallel.layout import Layout
from workloads.diffusion import catalog
from workloads.spec import BadInput, Config

T = TypeVar("T")


@dataclass
class Script:
    body: str
    carried: set[str]  # the names, among the recipe's settings, that the body honours
    notes: list[str] = field(default_factory=list)
    launch: str = ""  # the command that starts the body, if that is a Python program


class Engine(Protocol):
    NAME: str  # with the version whose flags are written

    def write(self, recipe: Recipe) -> Script:
        """Raises `BadInput` for a model or a layout that the engine lacks."""


def model_of(recipe: Recipe, engine: str, entry: type[T]) -> T:
    """Return what the row's model states under `facts.engines` for this engine, as the type `entry`."""
    if recipe.weights.factory:
        raise BadInput("it loads a checkpoint, and cannot call workload.factory")
    if (stated := recipe.weights.facts.engines.get(engine)) is None:
        known = ", ".join(_pipelines_of(engine))
        raise BadInput(
            f"{recipe.weights.pipeline} is not among the pipelines that it is known to split: {known}"
        )
    if not isinstance(recipe.call["prompt"], str):
        raise BadInput("its command takes one prompt, and workload.call.prompt is a list")
    if recipe.config.model.get("lora_2"):
        raise BadInput("its command cannot give each of two transformers its own LoRA, as model.lora_2 does")
    try:
        return msgspec.convert(stated, entry)
    except msgspec.ValidationError as error:
        raise BadInput(f"model.facts.engines.{engine}: {error}") from None


def _pipelines_of(engine: str) -> list[str]:
    pipelines = dict.fromkeys(name for model in catalog.full_size_models() for name in model.pipelines)
    facts = {name: catalog.facts_of_pipeline(name, {}) for name in pipelines}
    return [name for name, known in facts.items() if known and known.engines.get(engine) is not None]


def require_axes(layout: Layout, axes: Collection[str], model: str = "") -> None:
    """Patch parallel counts only in `full_sync`, as an all-gather of keys and values."""
    for axis, degree in layout.degrees.items():
        if axis not in axes:
            has = f"it has only {', '.join(axes)}" if axes else "it runs on one rank only"
            raise BadInput(f"it lacks {axis}={degree}{model and f' for {model}'}; {has}")
    if layout.patch > 1 and layout.sync_mode != "full_sync":
        raise BadInput(f"it lacks patch parallel with sync_mode={layout.sync_mode}; it has only full_sync")


def as_flags(recipe: Recipe, flags: Mapping[str, str], fixed: Config) -> tuple[Config, set[str]]:
    """The row's call under an engine's `flags`, and the names that this carries.

    `fixed` is what the engine uses where it has no flag, which carries an equal value.
    """
    facts = recipe.weights.facts
    call = dict(recipe.call)
    # Engines have their own defaults for these.
    call |= {name: value for name, value in facts.explicit_call.items() if name not in call}
    call |= {f"model.scheduler.{key}": recipe.weights.scheduler.get(key) for key in facts.explicit_scheduler}
    if len(recipe.weights.transformers) > 1:  # diffusers' default, which is not every engine's
        call.setdefault("guidance_scale_2", call.get("guidance_scale"))
    given = {name: value for name, value in call.items() if name in flags and value is not None}
    equal = {name for name, value in call.items() if name in fixed and fixed[name] == value}
    return {flags[name]: value for name, value in given.items()}, given.keys() | equal
