"""`model.lora` and `model.lora_scale`: which files, and how strongly each counts. No torch."""

import math
from pathlib import Path
from typing import Any

from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion.loading import parts
from workloads.spec import BadInput

KEY = "model.lora"
PEFT_CONFIG = "adapter_config.json"
_USUAL_STEMS = ("pytorch_lora_weights", "adapter_model")  # as diffusers and PEFT save one


def adopt(model: ModelSpec) -> None:
    """Pin each LoRA to one file. A list of one becomes its value, so that equal points merge."""
    names = _listed(model.lora)
    if not all(isinstance(name, str) and name for name in names):
        raise BadInput(f"{KEY}={model.lora} must be a file, a folder or a hub id, or a list of them")
    given = model.lora_scale
    scales = given if isinstance(given, list) else [1.0 if given is None else given] * max(len(names), 1)
    if not all(type(scale) in (int, float) and math.isfinite(scale) for scale in scales):
        raise BadInput(f"model.lora_scale={given} must be a number, or a list of them")
    if not names:
        model.lora = model.lora_scale = None
        return
    if len(scales) != len(names):
        raise BadInput(f"model.lora_scale={given} must be one number, or one for each of {len(names)} LoRAs")
    files, scales = [str(_file(hub.locate(KEY, name))) for name in names], [float(s) for s in scales]
    model.lora = files if len(files) > 1 else files[0]
    model.lora_scale = scales if len(set(scales)) > 1 else scales[0]


def scaled(model: ModelSpec) -> list[tuple[str, float]]:
    """Each LoRA of an adopted model, with its scale."""
    names, scale = _listed(model.lora), model.lora_scale
    return list(zip(names, scale if isinstance(scale, list) else [scale] * len(names), strict=True))


def fetch(model: ModelSpec) -> None:
    """See that each file is on disk and whole, with PEFT's config if it has one."""
    for name, _ in scaled(model):
        source = hub.locate(KEY, name)
        try:
            parts.require_readable(source.fetch())
        except parts.Incomplete as fault:
            raise BadInput(f"{KEY}={name} does not load: {fault}") from None
        if source.revision and source.local.stem == "adapter_model":
            beside = str(Path(source.path).with_name(PEFT_CONFIG))
            hub.download(source.name, source.revision, beside, key=KEY)


def path(name: str) -> Path:
    """A fetched LoRA's file. Needs no network."""
    return hub.locate(KEY, name).local


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _file(source: hub.Source) -> hub.Source:
    """The one LoRA in a folder. Where diffusers would take any of several, the user must choose."""
    if source.local.suffix in hub.WEIGHT_SUFFIXES and not source.local.is_dir():
        return source
    names = [name for name in source.files(or_cached=True) if not name.startswith(("optimizer", "scheduler"))]
    for suffix in (".safetensors", ".bin"):
        found = [name for name in names if name.endswith(suffix)]
        found = [name for name in found if name.removesuffix(suffix) in _USUAL_STEMS] or found
        if len(found) > 1:
            raise BadInput(f"{KEY}={source} has {len(found)} weights files; name one, as {source / found[0]}")
        if found:
            return source / found[0]
    raise BadInput(f"{KEY}={source} is not a .safetensors or .bin file, and holds none")
