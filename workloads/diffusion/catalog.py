"""This module reads the built-in models from conf/model, and looks up their `facts`. It imports no torch.

Facts describe a model and are not settings, so a point of a built-in model does not store them. They are
looked up by the class of the pipeline or of the transformer, which also works for pipelines that name no
model.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from workloads.config import ModelSpec
from workloads.spec import BadInput, Config

_FOLDER = Path(__file__).resolve().parents[2] / "conf" / "model"
MINI = "_mini"  # ends the name of a model's small variant


class SizeArguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """SizeArguments names the transformer's arguments that give its sizes."""

    heads: str = "num_attention_heads"
    layers: str = "num_layers"
    more_layers: str = "num_single_layers"  # it may be zero or absent
    width: str | None = None  # for a transformer that has no attention_head_dim
    positions: str | None = None  # a list that ends with the most rows and columns of tokens


class Facts(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Facts holds the keys of `model.facts`, which docs/extending.md explains."""

    # The transformer.
    size_arguments: SizeArguments = SizeArguments()
    fixed_sizes: dict[str, int | float] = {}
    unsupported_arguments: tuple[str, ...] = ()
    joint_text: bool | None = None
    in_channels_per_token: bool = False
    position_table: bool = False
    # The text encoders and the VAE.
    text_encoder_parameters: float = 5.7e9  # as many as UMT5-XXL has
    single_frames: bool = False
    float32_vae: bool = False
    vae_tiling: Literal["by_size", "by_stride"] | None = None
    # The pipeline.
    batches_guidance: bool = True
    guidance_argument: str = "guidance_scale"
    takes_negative_prompt: bool = True
    first_tokenizer_tokens: int | None = None
    fixed_call: Config = {}
    lora_parts: tuple[str, ...] = ()
    # For `export`.
    published: str | None = None
    explicit_call: Config = {}
    explicit_scheduler: tuple[str, ...] = ()
    engines: Config = {}


@cache
def shipped_models() -> dict[str, ModelSpec]:
    """Return each built-in model by its name, with what it inherits. Interpolations stay as text."""
    paths = sorted(_FOLDER.glob("*.yaml"))
    files = {path.stem: yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in paths}

    def composed(name: str) -> Config:
        config: Config = {}
        for part in files[name].get("defaults", ["_self_"]):
            config = _merged(config, files[name] if part == "_self_" else composed(part))
        return config

    return {name: ModelSpec.of(composed(name)) for name in files}


def full_size_models() -> list[ModelSpec]:
    return [model for name, model in shipped_models().items() if not name.endswith(MINI)]


def is_built_in(adapter: str) -> bool:
    """Return whether a built-in model has the adapter with this class path."""
    return any(model.adapter == adapter for model in shipped_models().values())


@cache
def model_of_transformer(class_name: str | None) -> ModelSpec | None:
    """Return the first built-in model whose transformer has this class."""
    return next((m for m in full_size_models() if m.transformer["_class_name"] == class_name), None)


@cache
def models_of_pipeline(class_name: str | None) -> list[ModelSpec]:
    return [model for model in full_size_models() if class_name in model.pipelines]


def facts_of(model: ModelSpec) -> Facts:
    """Return the facts that a point's model states itself, or else those of the built-in one like it."""
    if model.facts:
        return stated_facts(model)
    facts = facts_of_pipeline(next(iter(model.pipelines), None), model.pipeline or {})
    return facts or facts_of_transformer(model.transformer.get("_class_name"))


def facts_of_pipeline(class_name: str | None, options: Mapping[str, Any]) -> Facts | None:
    """Return the facts of the built-in model that loads such a pipeline, whose settings are `options`."""
    return _facts_of_pipeline(class_name, frozenset(key for key, value in options.items() if value))


@cache
def _facts_of_pipeline(class_name: str | None, options: frozenset[str]) -> Facts | None:
    def distance(model: ModelSpec) -> tuple[int, int]:
        """Rank first the models that load the fewest pipelines, and then those with the closest settings."""
        return len(model.pipelines), len(options.symmetric_difference(model.pipeline or {}))

    models = models_of_pipeline(class_name)
    return stated_facts(min(models, key=distance)) if models else None


@cache
def facts_of_transformer(class_name: str | None) -> Facts:
    """Return the facts of a transformer's class, without those that hold only for a built-in pipeline."""
    model = model_of_transformer(class_name)
    if model is None:
        return Facts()
    return msgspec.structs.replace(stated_facts(model), lora_parts=(), published=None, engines={})


def stated_facts(model: ModelSpec) -> Facts:
    """Return the facts that a model's config states. Raise `BadInput` if they are malformed."""
    try:
        return msgspec.convert(model.facts or {}, Facts)
    except msgspec.ValidationError as error:
        raise BadInput(f"model.facts of {model.name}: {error}") from None


def forget_built_in_facts(model: ModelSpec) -> None:
    """Remove the facts from a point's config if they can be looked up again."""
    relatives = models_of_pipeline(next(iter(model.pipelines), None))
    if any(model.facts == relative.facts for relative in relatives):
        model.facts = None


def with_variants(model: ModelSpec, known: Config) -> ModelSpec:
    """Return the model with the changes of each variant that fits it. `known` adds a checkpoint's configs."""
    for variant in model.variants:
        if _contains(model | known, variant["when"]):
            model = model | variant["then"]
    return model


def _contains(whole: Any, part: Any) -> bool:
    """Return whether `whole` has every key of `part` with the same value, at any depth."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(_contains(whole.get(key), value) for key, value in part.items())
    return bool(whole == part)


def _merged(base: Config, changes: Config) -> Config:
    """Merge as Hydra does: mappings key by key, and everything else by replacing it."""
    merged = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_mappings else value
    return merged
