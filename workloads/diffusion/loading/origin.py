"""This module works out where a model's weights come from: a checkpoint, a transformer alone, or LoRAs."""

import json
from functools import cache
from pathlib import Path

from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion import experts
from workloads.diffusion.loading import checkpoint, lora_files, shipped, transformer_from
from workloads.spec import BadInput

# Besides a model's usual class of VAE, these decode its latent in one call that draws no noise.
_OTHER_DECODERS = ("AutoencoderTiny", "AsymmetricAutoencoderKL")


def adopt(model: ModelSpec) -> None:
    """Pin every source of weights, and put their configs in `model`."""
    alone = model.transformer_from is not None
    preset = model.transformer
    if model.checkpoint is not None:
        checkpoint.adopt(model)
    if alone and model.checkpoint is None and experts.boundary(model) is not None:
        raise BadInput(
            f"model.transformer_from is one of {model.name}'s two; add model.checkpoint for the other"
        )
    if alone:
        transformer_from.adopt(model, {} if model.transformer is preset else model.transformer)
    lora_files.adopt(model)
    model.trained = model.trained and model.checkpoint is None and not alone and shipped.fit(model)


def why_not_decode(model: ModelSpec, usual_class: str | None) -> str | None:
    """Return why the model's VAE would not show what the transformer drew, if it would not."""
    vae = model.vae
    if model.checkpoint is None:
        if model.transformer_from:
            return "workload.decode=true needs a VAE: add model.checkpoint to model.transformer_from"
    elif vae.get("quantization_config") or vae["_class_name"] not in (usual_class, *_OTHER_DECODERS):
        kind = f"quantized {vae['_class_name']}" if vae.get("quantization_config") else vae["_class_name"]
        return (
            f"model.checkpoint={model.checkpoint} has a {kind} as its vae, which is not run; "
            "set workload.decode=false"
        )
    return None


def local_files(model: ModelSpec, decode: bool) -> dict[str, Path]:
    """Return the files and folders on disk that the weights come from. On the hub, a commit pins them."""
    sources = lora_files.sources(model)
    # PEFT keeps a LoRA's alpha in a file beside it.
    beside = [lora.local.with_name(lora_files.PEFT_CONFIG) for lora in sources if not lora.revision]
    if model.transformer_from:
        sources.append(hub.locate(transformer_from.KEY, model.transformer_from))
    paths = [source.local for source in sources if not source.revision] + list(filter(Path.is_file, beside))
    if model.checkpoint and not model.revision:
        parts = [*_parts_of_checkpoint(model, decode), *checkpoint.text_parts(model)]
        paths += [checkpoint.folder(model) / part for part in parts]
    return {str(path): path for path in paths}


def label(model: ModelSpec) -> str:
    """Return the `weights` column, as in `owner/name + transformer /a.safetensors + lora /b.bin × 0.8`."""
    names = [model.checkpoint] if model.checkpoint else []
    if model.transformer_from:
        names.append(f"transformer {model.transformer_from}")
    names = names or [shipped.NAME if model.trained else "random"]
    for transformer, (key, _) in lora_files.KEYS.items():
        for name, scale in lora_files.scaled(model, transformer):
            names.append(f"{key} {name}" if scale == 1 else f"{key} {name} × {scale:g}")
    return " + ".join(names)


def fetch(model: ModelSpec, decode: bool) -> None:
    """Download what is missing, and check it against the model's config."""
    if model.checkpoint or model.transformer_from or model.lora or model.lora_2:
        _fetch(json.dumps(model), decode)


@cache
def _fetch(model_json: str, decode: bool) -> None:
    """Do the work of `fetch`. It is cached, so it runs once for all the points of a model."""
    model = ModelSpec.of(json.loads(model_json))
    lora_files.fetch(model)  # the smallest first
    if model.transformer_from:
        transformer_from.fetch(model)
    if model.checkpoint:
        checkpoint.fetch(model, _parts_of_checkpoint(model, decode))
    from workloads.diffusion.loading import weights  # imports torch, which planning must not

    for part in _parts(model, decode):
        weights.check(model, part)


def _parts(model: ModelSpec, decode: bool) -> tuple[str, ...]:
    return *experts.transformers(model), *(["vae"] if decode else [])


def _parts_of_checkpoint(model: ModelSpec, decode: bool) -> tuple[str, ...]:
    return _parts(model, decode)[1 if model.transformer_from else 0 :]
