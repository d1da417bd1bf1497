"""This module loads a checkpoint's tokenizers and text encoders, as a pipeline with no other parts."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from workloads.config import ModelSpec
from workloads.diffusion.loading import checkpoint, lora_files, parts
from workloads.diffusion.loading.lora import Loras
from workloads.diffusion.loading.stored import Stored


def load(model: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the pipeline. Each weight goes straight to `device`, so the host never holds an encoder."""
    folder, loras = checkpoint.folder(model), Loras(model)
    given: dict[str, Any] = {}
    for part, kind in checkpoint.components(model).items():
        if kind and part.startswith("text_encoder"):  # one by one, as they need not be of one variant
            given[part] = _encoder(getattr(transformers, kind), folder / part, device, dtype)
            loras.fuse(part, given[part])
        elif not (kind and part.startswith("tokenizer")):
            given[part] = None
    return getattr(diffusers, model.pipelines[0]).from_pretrained(folder, **given)


def empty(model: ModelSpec, part: str) -> Any:
    """Return one text encoder with shapes but no weights."""
    kind = getattr(transformers, str(checkpoint.components(model)[part]))
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(checkpoint.folder(model) / part))


def _encoder(kind: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "device_map": device, "output_loading_info": True}
    config = kind.config_class.from_pretrained(folder)
    if getattr(config, "quantization_config", None) or (folder / lora_files.PEFT_CONFIG).exists():
        copy = parts.whole_weights(folder)
        options |= {"variant": copy.variant, "use_safetensors": copy.safetensors}
        encoder, loading = kind.from_pretrained(folder, **options)
    else:  # given the folder, transformers would map its files, and ignore float8 scales
        stored = Stored(folder)
        encoder, loading = kind.from_pretrained(None, config=config, state_dict=stored.tensors, **options)
        stored.require_read(loading["unexpected_keys"], encoder)
    missing = sorted(loading["missing_keys"])
    if missing:  # transformers has filled them with random values
        raise parts.Incomplete(f"{folder} has no tensor {missing[0]} ({len(missing)} missing in all)")
    return encoder
