"""This module reads and checks the config files of a diffusers pipeline. It imports no torch."""

import inspect
import json

import msgspec

from workloads import hub
from workloads.diffusion import catalog
from workloads.diffusion.loading.parts import Incomplete
from workloads.spec import BadInput, Config

# The arguments that are read before a model is built.
_PLANNED = (
    *("num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim", "ffn_dim"),
    *("patch_size", "sample_size", "pos_embed_max_size", "rope_max_seq_len", "num_embeds_ada_norm"),
    *("guidance_embeds", "joint_attention_dim", "block_out_channels", "temperal_downsample"),
    *("mlp_ratio", "patch_size_t", "spatial_compression_ratio", "temporal_compression_ratio"),
)
GENERIC_TRANSFORMER = "Transformer2DModel"  # some models were published under this older class
UNKNOWN = (
    'workload=pipeline sweeps any diffusers pipeline, and "Adding a model" (docs/extending.md) has the rest'
)
QUANTIZED = "only float weights can be split, so use the model that it was made from"


def read(folder: hub.Source, file: str) -> Config:
    """Return the contents of a JSON file in `folder`. Raise `Incomplete` if there is no such file."""
    try:
        config = json.loads((folder / file).fetch().read_bytes())
    except (OSError, hub.NoSuchFile):
        raise Incomplete(f"no {file}") from None
    except ValueError as error:
        raise BadInput(f"{folder.setting}: {file} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise BadInput(f"{folder.setting}: {file} is not a JSON object")
    return config


def transformer(source: hub.Source, theirs: Config, ours: Config) -> Config:
    """Check a stored transformer's config. Return it with today's class name and the defaults filled in."""
    kind, found = ours["_class_name"], theirs.get("_class_name")
    if found not in (kind, GENERIC_TRANSFORMER):
        if model := catalog.model_of_transformer(found):
            hint = f"use model={model.name}"
        elif found:
            hint = f"no built-in model has it, but {UNKNOWN}"
        else:
            hint = "give weights in their original format as model.transformer_from=FILE"
        raise BadInput(f"{source.setting} has {found} as its transformer, not {kind}; {hint}")
    if theirs.get("quantization_config"):
        raise BadInput(f"{source.setting} has a quantized transformer; {QUANTIZED}")
    return _completed(theirs | {"_class_name": kind}, ours)


def vae(source: hub.Source, theirs: Config, ours: Config) -> Config:
    """Check a stored VAE's config, and return it. Any class will do if its config gives its downscaling."""
    if theirs.get("_class_name") == ours["_class_name"]:
        return _completed(theirs, ours)
    if "decoder_block_out_channels" in theirs or theirs.get("_class_name") == "AutoencoderTiny":
        theirs = {"block_out_channels": theirs.get("decoder_block_out_channels", [64] * 4)} | theirs
    if "up_block_out_channels" in theirs:
        theirs = {"block_out_channels": theirs["up_block_out_channels"]} | theirs
    scales = ("temperal_downsample", "temporal_compression_ratio")
    scale_key = next((key for key in scales if key in ours), "block_out_channels")
    if scale_key not in theirs:
        raise BadInput(
            f"{source.setting} has {theirs.get('_class_name')} as its vae, not {ours['_class_name']}; give "
            "it as model.transformer_from, with a model.checkpoint that has the usual VAE"
        )
    return theirs


def _completed(theirs: Config, ours: Config) -> Config:
    """Add diffusers' defaults for the arguments that the planner reads and a stored config omits."""
    sizes = msgspec.structs.astuple(catalog.facts_of_transformer(ours["_class_name"]).size_arguments)
    omitted = [key for key in (*_PLANNED, *sizes) if key in ours and key not in theirs]
    if omitted:
        import diffusers  # slow, but a config that diffusers wrote has all of these

        arguments = inspect.signature(getattr(diffusers, ours["_class_name"])).parameters
        return theirs | json.loads(json.dumps({key: arguments[key].default for key in omitted}))
    return theirs
