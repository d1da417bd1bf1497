"""A diffusers pipeline in a folder or on the hub. Planning reads its configs; `fetch` gets the rest."""

import inspect
import json
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from workloads.diffusion import hub, parts
from workloads.spec import BadInput, Config

_MODELS = Path(__file__).resolve().parents[2] / "conf" / "model"
_INDEX = "model_index.json"
_CONFIGS = {
    "transformer": "transformer/config.json",
    "scheduler": "scheduler/scheduler_config.json",
    "vae": "vae/config.json",
}
# The arguments that are read before a model is built.
_PLANNED = (
    *("num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim", "ffn_dim"),
    *("patch_size", "sample_size", "pos_embed_max_size", "rope_max_seq_len", "num_embeds_ada_norm"),
    *("guidance_embeds", "joint_attention_dim", "block_out_channels", "temperal_downsample"),
)


def adopt(model: Config) -> None:
    """Put the checkpoint's own configs in `model`, and pin it to an absolute path or a commit.

    What `model` says of its scheduler goes over the checkpoint's.
    """
    name, revision = _locate(model["checkpoint"], model["revision"])
    index = _read(name, revision, _INDEX)
    pipeline = index.get("_class_name")
    if pipeline not in model["pipelines"]:
        raise BadInput(
            f"model.checkpoint={name} is a {pipeline}, but model={model['name']} loads a "
            f"{' or a '.join(model['pipelines'])}; {_model_for(pipeline)}"
        )
    configs = {part: _read(name, revision, file) for part, file in _CONFIGS.items()}
    for key in model["unsupported"]:
        if index.get(key):
            raise BadInput(f"model.checkpoint={name} sets {key}, which model={model['name']} does not run")
    if model["text_tokens"] is not None:
        _require_text_parts(name, _classes(index))
    for part in ("transformer", "vae"):
        configs[part] = _as_built(name, part, configs[part], model[part])
    if "_class_name" not in configs["scheduler"]:
        raise BadInput(f"model.checkpoint={name}: {_CONFIGS['scheduler']} has no _class_name")
    configs["scheduler"] |= model["scheduler"]
    model |= configs | {"checkpoint": name, "revision": revision, "pipelines": [pipeline]}


def folder(model: Config) -> Path:
    """Where a fetched checkpoint lies. Needs no network."""
    name, revision = model["checkpoint"], model["revision"]
    return hub.download(name, revision, _INDEX, offline=True).parent if revision else Path(name)


def components(model: Config) -> dict[str, str | None]:
    """The class of each part of the pipeline, or None for one that the checkpoint leaves out."""
    return _classes(_read(model["checkpoint"], model["revision"], _INDEX))


def fetch(model: Config, models: tuple[str, ...]) -> None:
    """See that `models` and the text encoders are on disk and whole. Of each, one copy is downloaded."""
    name, revision, root = model["checkpoint"], model["revision"], folder(model)
    text = [
        part
        for part, kind in components(model).items()
        if kind and part.startswith(("tokenizer", "text_encoder"))
    ]
    try:
        for part in (*models, *text):
            if revision and not _is_whole(root / part):
                _download(name, revision, root / part)
            parts.require_whole(root / part)
    except parts.Incomplete as fault:
        raise BadInput(f"model.checkpoint={name} is not a whole diffusers pipeline: {fault}") from None


@cache
def shipped_models() -> dict[str, Config]:
    """Each built-in model's own file, without what it inherits."""
    return {file.stem: yaml.safe_load(file.read_bytes()) for file in sorted(_MODELS.glob("*.yaml"))}


def _classes(index: Config) -> dict[str, str | None]:
    return {part: kind[-1] for part, kind in index.items() if isinstance(kind, list) and kind}


def _require_text_parts(name: str, classes: dict[str, str | None]) -> None:
    """Only a third encoder, SD3's T5, may be left out."""
    suffixes = [""]
    suffixes += ["_2"] if {"text_encoder_2", "tokenizer_2"} & classes.keys() else []
    suffixes += ["_3"] if classes.get("text_encoder_3") else []
    for part in (kind + suffix for suffix in suffixes for kind in ("text_encoder", "tokenizer")):
        if not classes.get(part):
            raise BadInput(f"model.checkpoint={name} cannot encode a prompt: {_INDEX} names no {part}")


def _locate(name: str, revision: str | None) -> tuple[str, str | None]:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return str(path.resolve()), None
    if path.is_file():
        raise BadInput(f"model.checkpoint={name} is a file; it must be a folder that holds {_INDEX}")
    if name.startswith((".", "/", "~")) or name.count("/") != 1:
        raise BadInput(f"model.checkpoint={name} is neither a folder nor a hub id such as owner/name")
    return name, _commit(name, revision)


@cache
def _commit(name: str, revision: str | None) -> str:
    """Asked once, so that every point of a sweep gets the same."""
    return hub.download(name, revision, _INDEX).parent.name


def _read(name: str, revision: str | None, file: str) -> Config:
    path = hub.download(name, revision, file) if revision else Path(name, file)
    try:
        config = json.loads(path.read_bytes())
    except OSError:
        raise BadInput(f"model.checkpoint={name} is not a whole diffusers pipeline: no {file}") from None
    except ValueError as error:
        raise BadInput(f"model.checkpoint={name}: {file} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise BadInput(f"model.checkpoint={name}: {file} is not a JSON object")
    return config


def _model_for(pipeline: Any) -> str:
    for name, model in shipped_models().items():
        if pipeline in model.get("pipelines", ()):
            return f"use model={name}"
    return "no built-in model loads it"


def _as_built(name: str, part: str, theirs: Config, ours: Config) -> Config:
    """A checkpoint's config under today's class name, with the defaults that planning needs."""
    kind = ours["_class_name"]
    # PixArt and DiT were published before they had classes of their own.
    if theirs.get("_class_name") not in (kind, "Transformer2DModel"):
        raise BadInput(f"model.checkpoint={name} has {theirs.get('_class_name')} as its {part}, not {kind}")
    if theirs.get("quantization_config"):
        raise BadInput(f"model.checkpoint={name} has a quantized {part}; only plain weights can be split")
    if omitted := [key for key in _PLANNED if key in ours and key not in theirs]:
        import diffusers  # slow, but a config that diffusers wrote has all of these

        arguments = inspect.signature(getattr(diffusers, kind)).parameters
        theirs = theirs | json.loads(json.dumps({key: arguments[key].default for key in omitted}))
    return theirs | {"_class_name": kind}


def _is_whole(part: Path) -> bool:
    try:
        parts.require_whole(part)
    except parts.Incomplete:
        return False
    return True


def _download(name: str, revision: str, part: Path) -> None:
    listed = [Path(file) for file in hub.list_files(name, revision)]
    names = [file.name for file in listed if file.parent == Path(part.name)]

    def get(files: list[str]) -> None:
        for file in files:
            hub.download(name, revision, f"{part.name}/{file}")

    if part.name.startswith("tokenizer"):
        # Its config comes last, so that a broken-off download does not pass for a whole one.
        get(sorted(names, key=lambda file: file == "tokenizer_config.json"))
    elif copies := parts.copies(names):
        get(["config.json", copies[0].name])
        get([file.name for file in copies[0].files(part)])
    else:
        raise parts.Incomplete(f"no weights in {part.name}/")
