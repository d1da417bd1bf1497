"""This module handles `model.transformer_from`, a transformer alone in a folder or a single file."""

from pathlib import Path

from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion import catalog
from workloads.diffusion.loading import configs, parts
from workloads.spec import BadInput, Config

KEY = "model.transformer_from"
# What a transformer must share with the VAE and the text encoders that it was trained with.
_INTERFACE = (
    *("in_channels", "joint_attention_dim", "pooled_projection_dim", "caption_channels", "text_dim"),
    *("text_embed_dim", "cap_feat_dim"),
)


def is_single_file(name: str) -> bool:
    """Return whether this names a single file, which has no config and so takes the model's."""
    return name.partition("?")[0].endswith(hub.WEIGHT_SUFFIXES)


def adopt(model: ModelSpec, replaced: Config) -> None:
    """Pin the source to an absolute path or a commit, and put a folder's config in `model`.

    `replaced` is the config of the checkpoint's transformer, or empty if there is none.
    """
    source = hub.locate(KEY, model.transformer_from)
    if source.local.suffix == ".gguf":
        raise BadInput(f"{KEY}={source} is quantized (GGUF); {configs.QUANTIZED}")
    if not is_single_file(str(source)):
        source, theirs = _find_config(source)
        theirs = configs.transformer(source, theirs, model.transformer)
        _require_fit(source, theirs, replaced)
        model.transformer = theirs
    model.transformer_from = str(source)


def fetch(model: ModelSpec) -> None:
    """Download the weights if they are missing, and check that they are whole."""
    source = hub.locate(KEY, model.transformer_from)
    try:
        if is_single_file(str(source)):
            parts.require_readable(source.fetch())
        else:
            parts.fetch(source)
    except parts.Incomplete as fault:
        raise BadInput(f"{KEY}={source} does not load: {fault}") from None


def path(model: ModelSpec) -> Path:
    """Return the fetched folder or file. This needs no network."""
    return hub.locate(KEY, model.transformer_from).local


def _find_config(source: hub.Source) -> tuple[hub.Source, Config]:
    """Return the transformer's folder and config. It is in `transformer/`, or else in `source` itself."""
    if source.local.is_file():
        raise BadInput(f"{KEY}={source} is no weights file: its name must end in .safetensors, .ckpt or .bin")
    unreached = None
    for folder in (source / "transformer", source):
        try:
            return folder, configs.read(folder, "config.json")
        except parts.Incomplete:
            continue
        except hub.OutOfReach as error:  # the cache may have the other
            unreached = error
    if unreached:
        raise unreached
    files = [name for name in source.files() if is_single_file(name)]
    hint = f"; for a single file, name it, as in {KEY}={source / files[0]}" if files else ""
    raise BadInput(f"{KEY}={source} has no config.json or transformer/config.json{hint}")


def _require_fit(source: hub.Source, theirs: Config, ours: Config) -> None:
    per_token = catalog.facts_of_transformer(theirs["_class_name"]).in_channels_per_token
    packed = theirs["patch_size"] ** 2 if per_token else 1
    if theirs.get("in_channels", 0) > packed * (theirs.get("out_channels") or float("inf")):
        raise BadInput(f"{KEY}={source} also takes a picture or a mask; only generation from text is run")
    for key in _INTERFACE:
        if key in theirs and key in ours and theirs[key] != ours[key]:
            raise BadInput(
                f"{KEY}={source} has {key}={theirs[key]}, but the VAE and text encoders of "
                f"model.checkpoint are for {ours[key]}; give the pipeline that it was trained with"
            )
