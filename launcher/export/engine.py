"""This module defines what an engine must provide, and holds the helpers that the engines share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import msgspec

from launcher.export.generation import Generation
from parallel.layout import Layout
from workloads.diffusion import catalog
from workloads.spec import BadInput, Config

T = TypeVar("T")


@dataclass
class Script:
    """A Script is the program or the command that an engine writes for a row."""

    body: str
    carried: set[str]  # the names of the row's settings that the body honours
    notes: list[str] = field(default_factory=list)
    launch: str = ""  # the command that starts the body, if that is a Python program


class Engine(Protocol):
    """An Engine is a module of `engines/` that writes a script for another inference tool."""

    NAME: str  # it includes the version whose flags are written

    def write(self, generation: Generation) -> Script:
        """Return the script. Raise `BadInput` for a model or a layout that the engine lacks."""


def model_of(generation: Generation, engine: str, entry: type[T]) -> T:
    """Return what the row's model states under `facts.engines` for this engine, as the type `entry`."""
    if generation.weights.factory:
        raise BadInput("it loads a checkpoint, and cannot call workload.factory")
    stated = generation.weights.facts.engines.get(engine)
    if stated is None:
        known = ", ".join(_pipelines_of(engine))
        raise BadInput(
            f"{generation.weights.pipeline} is not among the pipelines that it is known to split: {known}"
        )
    if not isinstance(generation.call["prompt"], str):
        raise BadInput("its command takes one prompt, and workload.call.prompt is a list")
    if generation.config.model.get("lora_2"):
        raise BadInput("its command cannot give each of two transformers its own LoRA, as model.lora_2 does")
    try:
        return msgspec.convert(stated, entry)
    except msgspec.ValidationError as error:
        raise BadInput(f"model.facts.engines.{engine}: {error}") from None


def _pipelines_of(engine: str) -> list[str]:
    """Return the pipelines of the built-in models that state facts for this engine."""
    pipelines = dict.fromkeys(name for model in catalog.full_size_models() for name in model.pipelines)
    facts = {name: catalog.facts_of_pipeline(name, {}) for name in pipelines}
    return [name for name, known in facts.items() if known and known.engines.get(engine) is not None]


def require_axes(layout: Layout, axes: Collection[str], model: str = "") -> None:
    """Raise `BadInput` if the layout uses an axis that the engine lacks.

    Engines have patch parallel only in `full_sync`, which is an all-gather of keys and values.
    """
    for axis, degree in layout.degrees.items():
        if axis not in axes:
            has = f"it has only {', '.join(axes)}" if axes else "it runs on one rank only"
            for_model = f" for {model}" if model else ""
            raise BadInput(f"it lacks {axis}={degree}{for_model}; {has}")
    if layout.patch > 1 and layout.sync_mode != "full_sync":
        raise BadInput(f"it lacks patch parallel with sync_mode={layout.sync_mode}; it has only full_sync")


def as_flags(generation: Generation, flags: Mapping[str, str], fixed: Config) -> tuple[Config, set[str]]:
    """Map the pipeline's arguments to the engine's flags. Also return the arguments that the engine honours.

    `fixed` holds the values that the engine uses where it has no flag. An equal argument is honoured too.
    """
    facts = generation.weights.facts
    call = dict(generation.call)
    # Engines have different defaults for these arguments.
    call |= {name: value for name, value in facts.explicit_call.items() if name not in call}
    call |= {
        f"model.scheduler.{key}": generation.weights.scheduler.get(key) for key in facts.explicit_scheduler
    }
    if len(generation.weights.transformers) > 1:  # diffusers' default, which is not every engine's
        call.setdefault("guidance_scale_2", call.get("guidance_scale"))
    given = {name: value for name, value in call.items() if name in flags and value is not None}
    equal = {name for name, value in call.items() if name in fixed and fixed[name] == value}
    return {flags[name]: value for name, value in given.items()}, given.keys() | equal
