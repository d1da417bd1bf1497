"""This module reads the configs of `model.checkpoint`, a diffusers pipeline, and downloads its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion import catalog, experts
from workloads.diffusion.loading import configs, parts
from workloads.spec import BadInput, Config

_KEY = "model.checkpoint"
_INDEX = "model_index.json"
_SCHEDULER = "scheduler/scheduler_config.json"
_TRANSFORMER_ALONE = "to run a transformer alone, give it as model.transformer_from"
_AS_PIPELINE = "workload=pipeline runs it as it is"


def adopt(model: ModelSpec) -> None:
    """Put the checkpoint's configs in `model`, and pin the checkpoint to an absolute path or a commit.

    The keys that `model.scheduler` already has override those of the checkpoint's scheduler.
    """
    name = model.checkpoint
    path = hub.on_disk(name)
    is_file = path.is_file() if path else name.endswith(hub.WEIGHT_SUFFIXES)
    if is_file:
        raise BadInput(
            f"{_KEY}={name} is a file; it must be a folder that holds {_INDEX}; {_TRANSFORMER_ALONE}"
        )
    if not path and "/" not in name:
        raise BadInput(f"{_KEY}={name} is neither a folder nor a hub id such as owner/name")
    with _explain_missing_files(name):
        source = hub.locate_model(_KEY, name, model.revision, _INDEX)
    with _explain_missing_files(source.name):
        index = configs.read(source, _INDEX)
        _require_pipeline(source, index, model)
        transformer = _transformer_config(source, model)
        scheduler, vae = configs.read(source, _SCHEDULER), configs.read(source, "vae/config.json")
        model.pipeline = {key: x for key, x in index.items() if x and type(x) in (bool, float)} or None
        if experts.boundary(model) is not None:
            _require_same_config(source, transformer)
    if "_class_name" not in scheduler:
        raise BadInput(f"{source.setting}: {_SCHEDULER} has no _class_name")
    model.update(
        {
            "transformer": transformer,
            "scheduler": scheduler | model.scheduler,
            "vae": configs.vae(source, vae, model.vae),
            "checkpoint": source.name,
            "revision": source.revision,
            "pipelines": [index["_class_name"]],
        }
    )


def folder(model: ModelSpec) -> Path:
    """Return the folder of a fetched checkpoint. This needs no network."""
    return _source(model).local


def components(model: ModelSpec) -> dict[str, str | None]:
    """Return the class of each part of the pipeline, or None for a part that the checkpoint leaves out."""
    with _explain_missing_files(model.checkpoint):
        return _classes(configs.read(_source(model), _INDEX))


def published_scheduler(model: ModelSpec) -> Config:
    """Return the scheduler config that the checkpoint was published with, without any override."""
    return configs.read(_source(model), _SCHEDULER)


def text_parts(model: ModelSpec) -> dict[str, str]:
    """Return the class of each tokenizer and text encoder."""
    return {part: kind for part, kind in components(model).items() if kind and _is_text(part)}


def fetch(model: ModelSpec, models: tuple[str, ...]) -> None:
    """Download `models` and the text encoders if they are missing, and check that they are whole."""
    with _explain_missing_files(model.checkpoint):
        for part in (*models, *text_parts(model)):
            parts.fetch(_source(model) / part)


def _source(model: ModelSpec) -> hub.Source:
    return hub.Source(_KEY, model.checkpoint, model.revision)


def _transformer_config(source: hub.Source, model: ModelSpec) -> Config:
    """Return the checkpoint's transformer config. Under `transformer_from`, it may be quantized or absent."""
    replaced = model.transformer_from is not None
    try:
        theirs = configs.read(source, "transformer/config.json")
    except parts.Incomplete:
        if replaced:
            return model.transformer
        raise
    if replaced:
        theirs.pop("quantization_config", None)
    return configs.transformer(source, theirs, model.transformer)


def _require_same_config(source: hub.Source, first: Config) -> None:
    second = configs.read(source, f"{experts.SECOND}/config.json")
    for key in first.keys() & second.keys():
        if first[key] != second[key] and not key.startswith("_"):
            raise BadInput(f"{source.setting} has two transformers that differ in {key}; {_AS_PIPELINE}")


@contextmanager
def _explain_missing_files(name: str) -> Iterator[None]:
    """Turn an error about a missing file into a `BadInput` that names the checkpoint and a fix."""
    try:
        yield
    except (parts.Incomplete, hub.NoSuchFile) as error:
        fault = f"no {error.file}" if isinstance(error, hub.NoSuchFile) else str(error)
        hint = ""
        if fault in (f"no {_INDEX}", f"no {_SCHEDULER}", "no vae/config.json"):
            hint = f"; {_TRANSFORMER_ALONE}"
        elif "vae/" in fault:
            hint = "; to do without the VAE, set workload.decode=false"
        raise BadInput(f"{_KEY}={name} is not a whole diffusers pipeline: {fault}{hint}") from None


def _is_text(part: str) -> bool:
    return part.startswith(("tokenizer", "text_encoder"))


def _classes(index: Config) -> dict[str, str | None]:
    return {part: kind[-1] for part, kind in index.items() if isinstance(kind, list) and kind}


def _require_pipeline(source: hub.Source, index: Config, model: ModelSpec) -> None:
    pipeline = index.get("_class_name")
    if pipeline not in model.pipelines:
        raise BadInput(
            f"{source.setting} is a {pipeline}, but model={model.name} loads a "
            f"{' or a '.join(model.pipelines)}; {_model_for(pipeline)}"
        )
    for key in model.unsupported:
        if index.get(key):
            raise BadInput(f"{source.setting} sets {key}, which model={model.name} does not run")
    if model.text_tokens is not None:
        _require_text_parts(source, index)


def _require_text_parts(source: hub.Source, index: Config) -> None:
    """Raise `BadInput` unless the checkpoint has its text encoders and tokenizers. A third may be absent."""
    classes = _classes(index)
    needed = ["text_encoder", "tokenizer"]
    if "text_encoder_2" in classes or "tokenizer_2" in classes:
        needed += ["text_encoder_2", "tokenizer_2"]
    if classes.get("text_encoder_3"):
        needed += ["text_encoder_3", "tokenizer_3"]
    for part in needed:
        if not classes.get(part):
            raise BadInput(
                f"{source.setting} cannot encode a prompt: {_INDEX} names no {part}; {_TRANSFORMER_ALONE}"
            )
        library = index[part][0]
        if library != "transformers":
            raise BadInput(f"{source.setting} needs custom code, {library}, for {part}; {_TRANSFORMER_ALONE}")


def _model_for(pipeline: Any) -> str:
    if models := catalog.models_of_pipeline(pipeline):
        return f"use model={models[0].name}"
    return f"no built-in model loads it, but {configs.UNKNOWN}"
