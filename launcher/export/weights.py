"""This module finds where a row's pipeline comes from. It reads local files only, and needs no network."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from workloads.config import ModelSpec, PointConfig
from workloads.diffusion import catalog, experts
from workloads.diffusion.geometry import geometry_of
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import lora_files, parts
from workloads.hub import Source
from workloads.spec import BadInput, Config

_SCHEDULER = "scheduler/scheduler_config.json"
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
_ON_HUB = re.compile(r"([^/@]+/[^/@]+)@([^/]+)/?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Weights:
    """Weights name the checkpoint, the transformer, the LoRAs and the scheduler that a script must load."""

    pipeline: str = ""  # the name of its class, unless a factory makes it
    checkpoint: str = ""  # a folder or a hub id
    revision: str | None = None
    factory: str = ""
    stands_for: str = ""  # the built-in model that this checkpoint replaces, if the row ran without one
    same_size: bool = True  # whether the transformer has the architecture that ran
    transformer: Source | None = None
    loras: list[tuple[Source, float]] = field(default_factory=list)
    loras_2: list[tuple[Source, float]] = field(default_factory=list)  # of the second transformer
    options: Config = field(default_factory=dict)  # the pipeline's settings, such as boundary_ratio
    scheduler: Config = field(default_factory=dict)  # as far as it is known
    scheduler_changes: Config = field(default_factory=dict)  # the settings that differ from the checkpoint's
    vae: str | None = None  # the name of its class
    user_adapter: str = ""
    facts: catalog.Facts = field(default_factory=catalog.Facts)

    @property
    def source(self) -> Source:
        return Source("model.checkpoint", self.checkpoint, self.revision)

    @property
    def transformers(self) -> tuple[str, ...]:
        """Return the names that the transformers have in the pipeline."""
        two = self.options.get("boundary_ratio") is not None
        return (experts.FIRST, experts.SECOND) if two else (experts.FIRST,)

    @property
    def variant(self) -> str | None:
        """Return the variant to load, such as fp16, if a part is stored in no other form."""
        folders = [] if self.stands_for or self.factory else sorted(self.source.local.glob("*/"))
        for folder in folders:
            copies = parts.copies(file.name for file in folder.glob("*"))
            if copies and copies[0].variant:
                return copies[0].variant
        return None

    @property
    def scaled_float8(self) -> bool:
        """Return whether the transformer's first file has scales beside its weights."""
        place = (self.transformer or self.source / "transformer").local
        for file in sorted(place.glob("*.safetensors"))[:1] or [place]:
            with suppress(OSError, SafetensorError), safe_open(file, "numpy") as stored:
                return any(name.endswith(_SCALES) for name in stored.offset_keys())
        return False

    def read_json(self, file: str) -> Config:
        """Return a JSON file of the checkpoint, or an empty dict if the file is not on this machine."""
        if self.stands_for or self.factory:
            return {}
        with suppress(OSError, ValueError):
            return dict(json.loads((self.source / file).local.read_bytes()))
        return {}


def of_pipeline(config: PointConfig[Any]) -> Weights:
    """Return the weights of a point of the pipeline workload."""
    if factory := config.workload.factory:
        return Weights(factory=factory)
    weights = Weights(config.model.name, config.model.checkpoint, config.model.revision)
    options = weights.read_json("model_index.json")
    return replace(
        weights,
        options=options,
        facts=catalog.facts_of_pipeline(weights.pipeline, options) or weights.facts,
        scheduler=weights.read_json(_SCHEDULER),
        vae=weights.read_json("vae/config.json").get("_class_name"),
    )


def of_diffusion(config: DiffusionConfig) -> Weights:
    """Return the weights of a point of the diffusion workload."""
    model = config.model
    if model.checkpoint:
        weights = Weights(model.pipelines[0], model.checkpoint, model.revision)
        usual = weights.read_json(_SCHEDULER)
    else:
        weights = _published(config)
        usual = catalog.shipped_models().get(model.name, model).scheduler
    changes = {
        key: value
        for key, value in model.scheduler.items()
        if (key == "_class_name" or not key.startswith("_")) and (key, value) not in usual.items()
    }

    def loras_of(part: str) -> list[tuple[Source, float]]:
        scaled = lora_files.scaled(model, part) if weights.same_size else []
        return [(_source(name), scale) for name, scale in scaled]

    return replace(
        weights,
        transformer=_source(model.transformer_from) if model.transformer_from else None,
        loras=loras_of(experts.FIRST),
        loras_2=loras_of(experts.SECOND),
        options=model.pipeline or {},
        scheduler=model.scheduler,
        scheduler_changes=changes,
        vae=model.vae.get("_class_name"),
        user_adapter="" if catalog.is_built_in(model.adapter) else model.adapter,
        facts=catalog.facts_of(model),
    )


def _published(config: DiffusionConfig) -> Weights:
    """Return the published checkpoint of a model that ran without one, and so has no text encoder."""
    model, layout = config.model, config.layout
    release = _release(model)
    checkpoint = catalog.stated_facts(release).published
    if not checkpoint:
        raise BadInput(f"model={model.name} ran with no checkpoint; sweep it with model.checkpoint")
    same = bool(model.transformer_from) or not _differences(model, release)
    sizes = geometry_of(model | {"transformer": release.transformer})
    split = layout.ulysses * layout.tensor
    if not same and sizes.heads % split:
        raise BadInput(
            f"it ran with no checkpoint, and the {sizes.heads} heads of {checkpoint} do not split "
            f"{split} ways"
        )
    if not same and sizes.mlp_width % layout.tensor:
        raise BadInput(
            f"it ran with no checkpoint, and the MLP of {checkpoint} does not split {layout.tensor} ways"
        )
    return Weights(model.pipelines[0], checkpoint, stands_for=model.name, same_size=same)


def _release(model: ModelSpec) -> ModelSpec:
    """Return the full-size model whose published checkpoint is nearest to what ran."""
    named = catalog.shipped_models().get(model.name.removesuffix(catalog.MINI))
    if named is None:  # a user's model, which may have inherited a built-in one's checkpoint
        published = catalog.stated_facts(model).published
        for built_in in catalog.full_size_models():
            if catalog.stated_facts(built_in).published == published:
                return built_in
        return model
    family = catalog.models_of_pipeline(named.pipelines[0])
    relatives = [relative for relative in family if relative.pipeline == named.pipeline]
    return min([named, *relatives], key=lambda relative: _differences(model, relative))


def _differences(model: ModelSpec, release: ModelSpec) -> int:
    """Count the arguments in which two models' transformers differ."""
    arguments = {key: value for key, value in release.transformer.items() if "${" not in str(value)}
    return sum(model.transformer.get(key) != value for key, value in arguments.items())


def is_peft(lora: Source) -> bool:
    """Return whether PEFT saved this LoRA, in which case its config lies beside it."""
    return PurePosixPath(str(lora)).stem == "adapter_model"


def _source(pinned: str) -> Source:
    """Parse a file's location as a plan stores it: a path, or `owner/name@commit/path`."""
    on_hub = None if pinned.startswith("/") else _ON_HUB.fullmatch(pinned)
    return Source("", *on_hub.groups()) if on_hub else Source("", pinned)
