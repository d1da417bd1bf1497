"""This module finds the files and the scales that `model.lora` and `model.lora_2` name, without torch."""

import math
from pathlib import Path
from typing import Any

from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion import experts
from workloads.diffusion.loading import parts
from workloads.spec import BadInput

# For each transformer, the keys of `model` that give its LoRAs and their scales.
KEYS = {experts.FIRST: ("lora", "lora_scale"), experts.SECOND: ("lora_2", "lora_scale_2")}
PEFT_CONFIG = "adapter_config.json"
_USUAL_STEMS = ("pytorch_lora_weights", "adapter_model")  # as diffusers and PEFT save one


def adopt(model: ModelSpec) -> None:
    """Pin each LoRA to one file. A list of one becomes its value, so that equal points merge."""
    if model.lora_2 and experts.boundary(model) is None:
        raise BadInput(
            f"model.lora_2 is for a second transformer, and this {model.name} has one; use model.lora"
        )
    for key, scale_key in KEYS.values():
        names = _listed(model.get(key))
        if not all(isinstance(name, str) and name for name in names):
            raise BadInput(
                f"model.{key}={model[key]} must be a file, a folder or a hub id, or a list of them"
            )
        scales = _scales(f"model.{scale_key}", model.get(scale_key), len(names))
        files = [str(_file(hub.locate(f"model.{key}", name))) for name in names]
        model[key] = files if len(files) > 1 else next(iter(files), None)
        model[scale_key] = scales if len(set(scales)) > 1 else next(iter(scales), None)


def scaled(model: ModelSpec, transformer: str = experts.FIRST) -> list[tuple[str, float]]:
    """Return each LoRA of one transformer of an adopted model, with its scale."""
    names, scale = (getattr(model, key) for key in KEYS[transformer])
    names = _listed(names)
    scales = scale if isinstance(scale, list) else [scale] * len(names)
    return list(zip(names, scales, strict=True))


def sources(model: ModelSpec) -> list[hub.Source]:
    """Return the LoRA files of both transformers of an adopted model. This needs no network."""
    return [hub.locate(f"model.{key}", name) for key, _ in KEYS.values() for name in _listed(model.get(key))]


def fetch(model: ModelSpec) -> None:
    """Download each LoRA that is missing, with PEFT's config if it has one, and check that it is whole."""
    for source in sources(model):
        try:
            parts.require_readable(source.fetch())
        except parts.Incomplete as fault:
            raise BadInput(f"{source.key}={source} does not load: {fault}") from None
        if source.revision and source.local.stem == "adapter_model":
            beside = str(Path(source.path).with_name(PEFT_CONFIG))
            hub.download(source.name, source.revision, beside, key=source.key)


def one_sided(model: ModelSpec) -> list[str]:
    """Return a warning if only one of two transformers has LoRAs, since they are published in pairs."""
    if experts.boundary(model) is None or bool(model.lora) == bool(model.lora_2):
        return []
    given, which, other = ("lora", "first", "lora_2") if model.lora else ("lora_2", "second", "lora")
    return [f"model.{given} changes only the {which} of two transformers; model.{other} is for the other"]


def _scales(key: str, given: Any, count: int) -> list[float]:
    """Return a scale for each of `count` LoRAs."""
    common = 1.0 if given is None else given
    scales = given if isinstance(given, list) else [common] * max(count, 1)
    if not all(type(scale) in (int, float) and math.isfinite(scale) for scale in scales):
        raise BadInput(f"{key}={given} must be a number, or a list of them")
    if count and len(scales) != count:
        raise BadInput(f"{key}={given} must be one number, or one for each of {count} LoRAs")
    return [float(scale) for scale in scales[:count]]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _file(source: hub.Source) -> hub.Source:
    """Return the LoRA file that `source` is or holds. If a folder holds several, the user must choose."""
    if source.local.suffix in hub.WEIGHT_SUFFIXES and not source.local.is_dir():
        return source
    names = [name for name in source.files(or_cached=True) if not name.startswith(("optimizer", "scheduler"))]
    for suffix in (".safetensors", ".bin"):
        found = [name for name in names if name.endswith(suffix)]
        found = [name for name in found if name.removesuffix(suffix) in _USUAL_STEMS] or found
        if len(found) > 1:
            raise BadInput(
                f"{source.key}={source} has {len(found)} weights files; name one, as {source / found[0]}"
            )
        if found:
            return source / found[0]
    raise BadInput(f"{source.key}={source} is not a .safetensors or .bin file, and holds none")
