"""Where a row's pipeline comes from. Reads what of it is on disk, and needs no network."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from workloads.config import ModelSpec, PointConfig
from workloads.diffusion import experts
from workloads.diffusion.geometry import geometry_of
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import lora_files, parts
from workloads.diffusion.loading.configs import shipped_models
from workloads.hub import Source
from workloads.spec import BadInput, Config

# The release whose architecture each built-in model has.
PUBLISHED = {
    "pixart": "PixArt-alpha/PixArt-XL-2-1024-MS",
    "dit": "facebook/DiT-XL-2-256",
    "flux": "black-forest-labs/FLUX.1-dev",
    "flux_schnell": "black-forest-labs/FLUX.1-schnell",
    "sd3": "stabilityai/stable-diffusion-3-medium-diffusers",
    "wan": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "wan22": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    "wan22_5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "qwen_image": "Qwen/Qwen-Image",
    "flux2": "black-forest-labs/FLUX.2-dev",
    "flux2_klein": "black-forest-labs/FLUX.2-klein-4B",
    "z_image": "Tongyi-MAI/Z-Image",
    "hunyuan_video": "hunyuanvideo-community/HunyuanVideo",
}
_SCHEDULER = "scheduler/scheduler_config.json"
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
_ON_HUB = re.compile(r"([^/@]+/[^/@]+)@([^/]+)/?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Weights:
    pipeline: str = ""  # the name of its class, unless a factory makes it
    checkpoint: str = ""  # a folder or a hub id
    revision: str | None = None
    factory: str = ""
    stands_for: str = ""  # the built-in model that ran with no checkpoint, if this one takes its place
    same_size: bool = True  # whether the transformer has the architecture that ran
    transformer: Source | None = None
    loras: list[tuple[Source, float]] = field(default_factory=list)
    loras_2: list[tuple[Source, float]] = field(default_factory=list)  # of the second transformer
    options: Config = field(default_factory=dict)  # the pipeline's own, such as Wan2.2's boundary_ratio
    scheduler: Config = field(default_factory=dict)  # as far as it is known
    scheduler_changes: Config = field(default_factory=dict)  # where that is not the checkpoint's own
    vae: str | None = None  # the name of its class
    own_adapter: str = ""

    @property
    def source(self) -> Source:
        return Source("model.checkpoint", self.checkpoint, self.revision)

    @property
    def transformers(self) -> tuple[str, ...]:
        """Their names in the pipeline."""
        two = self.options.get("boundary_ratio") is not None
        return (experts.FIRST, experts.SECOND) if two else (experts.FIRST,)

    @property
    def variant(self) -> str | None:
        """Such as fp16, if a part is stored in no other form."""
        folders = [] if self.stands_for or self.factory else sorted(self.source.local.glob("*/"))
        stored = (parts.copies(file.name for file in folder.glob("*")) for folder in folders)
        return next((copies[0].variant for copies in stored if copies and copies[0].variant), None)

    @property
    def scaled_float8(self) -> bool:
        """Whether the transformer's first file has scales beside its weights."""
        place = (self.transformer or self.source / "transformer").local
        for file in sorted(place.glob("*.safetensors"))[:1] or [place]:
            with suppress(OSError, SafetensorError), safe_open(file, "numpy") as stored:
                return any(name.endswith(_SCALES) for name in stored.offset_keys())
        return False

    def saved(self, file: str) -> Config:
        """A JSON file of the checkpoint, or nothing if it is not on this machine."""
        if self.stands_for or self.factory:
            return {}
        with suppress(OSError, ValueError):
            return dict(json.loads((self.source / file).local.read_bytes()))
        return {}


def of_pipeline(config: PointConfig[Any]) -> Weights:
    if factory := config.workload.factory:
        return Weights(factory=factory)
    weights = Weights(config.model.name, config.model.checkpoint, config.model.revision)
    return replace(
        weights,
        options=weights.saved("model_index.json"),
        scheduler=weights.saved(_SCHEDULER),
        vae=weights.saved("vae/config.json").get("_class_name"),
    )


def of_diffusion(config: DiffusionConfig) -> Weights:
    model, shipped = config.model, shipped_models()
    own_adapter = all(one.get("adapter") != model.adapter for one in shipped.values())
    if model.checkpoint:
        weights = Weights(model.pipelines[0], model.checkpoint, model.revision)
        usual = weights.saved(_SCHEDULER)
    else:
        weights, usual = _published(config), _preset(model.name, "scheduler")
    changes = {
        key: value
        for key, value in model.scheduler.items()
        if (key == "_class_name" or not key.startswith("_")) and (key, value) not in usual.items()
    }
    loras = {
        part: [(_source(name), scale) for name, scale in lora_files.scaled(model, part) if weights.same_size]
        for part in lora_files.KEYS
    }
    return replace(
        weights,
        transformer=_source(model.transformer_from) if model.transformer_from else None,
        loras=loras[experts.FIRST],
        loras_2=loras[experts.SECOND],
        options=model.pipeline or {},
        scheduler=model.scheduler,
        scheduler_changes=changes,
        vae=model.vae.get("_class_name"),
        own_adapter=model.adapter if own_adapter else "",
    )


def _published(config: DiffusionConfig) -> Weights:
    """A built-in model has no text encoder, so its published checkpoint takes its place."""
    model = config.model
    if (name := model.name.removesuffix("_mini")) not in PUBLISHED:
        raise BadInput(f"model={model.name} ran with no checkpoint; sweep it with model.checkpoint")
    if name == "flux" and model.transformer.get("guidance_embeds") is False:
        name = "flux_schnell"
    full = _preset(name, "transformer")
    same = bool(model.transformer_from) or _has(model, full)
    heads, split = (
        geometry_of(model | {"transformer": full}).heads,
        config.layout.ulysses * config.layout.tensor,
    )
    if not same and heads % split:
        raise BadInput(
            f"it ran with no checkpoint, and the {heads} heads of {PUBLISHED[name]} do not split {split} ways"
        )
    return Weights(model.pipelines[0], PUBLISHED[name], stands_for=model.name, same_size=same)


def _has(model: ModelSpec, transformer: Config) -> bool:
    return all(model.transformer.get(key) == one for key, one in transformer.items() if "${" not in str(one))


def _preset(name: str, part: str) -> Config:
    """A built-in model's config of one part, with what it inherits."""
    preset = shipped_models().get(name, {})
    inherited = [_preset(parent, part) for parent in preset.get("defaults", ()) if parent != "_self_"]
    return {key: value for config in (*inherited, preset.get(part, {})) for key, value in config.items()}


def is_peft(lora: Source) -> bool:
    """Whether PEFT saved it, with its config beside it."""
    return PurePosixPath(str(lora)).stem == "adapter_model"


def _source(pinned: str) -> Source:
    """A path, or `owner/name@commit/path`, as a plan stores them."""
    on_hub = None if pinned.startswith("/") else _ON_HUB.fullmatch(pinned)
    return Source("", *on_hub.groups()) if on_hub else Source("", pinned)
