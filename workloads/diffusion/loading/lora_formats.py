"""This module reads a LoRA in any format that `load_lora_weights` takes, with diffusers' converters."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import utils
from torch import Tensor

from workloads.diffusion import diffusers_internals
from workloads.diffusion.loading import files, lora_files
from workloads.diffusion.loading.lazy import Recorder
from workloads.spec import BadInput, Config

_FACTOR = re.compile(r"(?P<layer>.+)\.(?P<factor>lora_A\.weight|lora_B\.weight|lora_B\.bias)")
# A distillation's changes to whole tensors, such as the norms' gains. diffusers applies only some of them.
_DIFFERENCE = re.compile(r".+\.diff(_[bm])?")
_NO_LORA = "it has no lora_A and lora_B tensors, so it is no LoRA for this model"
_KINDS = {
    "dora_scale|lora_magnitude_vector": "DoRA",
    "^(text_encoder|lora_te)": "for a text encoder",
    "lokr_|hada_": "LyCORIS",
}


@dataclass(frozen=True)
class Layer:
    """A Layer is a LoRA's change to one layer: `strength` × `up` @ `down`, and `strength` × `bias`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    strength: float


def read(path: Path, pipeline: Any) -> tuple[dict[str, dict[str, Layer]], list[str]]:
    """Return the layers that a LoRA changes in each part of a `pipeline` class, and the differences left out.

    Any other tensor that would be left out is refused.
    """
    stored = files.tensors(path)
    if not any(re.search("lora|lokr_|hada_", key) for key in stored):  # before a whole model is read
        raise BadInput(_NO_LORA)
    state = {key: x.read() for key, x in stored.items()}
    beside = path.with_name(lora_files.PEFT_CONFIG)
    if path.stem == "adapter_model" and beside.is_file():
        factors = {key.removeprefix("base_model.model."): x for key, x in state.items()}
        return {"transformer": _layers("transformer", factors, {}, json.loads(beside.read_bytes()))}, []

    with Recorder({state[key]: stored[key] for key in state}) as recorder:
        converted, alphas = _converted(dict(state), pipeline)
    config = json.loads(files.metadata(path).get("lora_adapter_metadata", "{}"))
    loadable = diffusers_internals.lora_parts(pipeline)
    parts = ["transformer", *(part for part in loadable if part.startswith("text_encoder"))]
    given = {}  # for each part: its factors, its alphas and its config
    for part in parts:
        factors = _under(part, converted)
        if factors:
            given[part] = factors, _under(part, alphas), _under(part, config)
    if not given:  # a transformer's `save_lora_adapter` writes no prefix
        given = {"transformer": (converted, alphas, config)}

    # The converters drop what they do not know, and at most log it.
    used: set[str] = set()
    for factors, _, _ in given.values():
        for tensor in factors.values():
            used |= recorder.made[tensor].sources
    left_out = [key for key, x in state.items() if key not in used and "alpha" not in key and x.float().any()]
    _refuse_any(key for key in left_out if not _DIFFERENCE.fullmatch(key))
    return {part: _layers(part, *found) for part, found in given.items()}, left_out


def listed(keys: list[str]) -> str:
    """Name the first of some tensors, with its kind, and count the others."""
    key, others = min(keys), len(keys) - 1
    first = f"{key} ({_kind(key)})" if _kind(key) else key
    return f"{first} and {others} more" if others else first


def _converted(state: dict[str, Tensor], pipeline: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors under diffusers' names, and the alphas that are not yet folded into them."""
    if not hasattr(pipeline, "lora_state_dict"):  # it has no loader of LoRAs
        return state, {}
    converted = pipeline.lora_state_dict(state, return_alphas=True)
    return (converted[0], converted[1] or {}) if isinstance(converted, tuple) else (converted, {})


def _layers(part: str, factors: dict[str, Tensor], alphas: Config, config: Config) -> dict[str, Layer]:
    """Return the change to each layer of one part. `config` is the saved `LoraConfig`, if there is one."""
    if part == "transformer":
        factors = utils.convert_unet_state_dict_to_peft(factors)
    else:
        factors = utils.convert_state_dict_to_peft(utils.convert_state_dict_to_diffusers(factors))
    names = list(dict.fromkeys(match["layer"] for match in map(_FACTOR.fullmatch, factors) if match))
    if not names:
        _refuse_any(filter(_kind, factors))
        raise BadInput(_NO_LORA)
    for key in (f"{name}.lora_{side}.weight" for name in names for side in "AB"):
        if key not in factors:
            raise BadInput(f"it has no tensor {key}")
    ranks = {name: len(factors[f"{name}.lora_A.weight"]) for name in names}

    def is_harmless(key: str) -> bool:
        """Return whether this is an alpha that equals its layer's rank, so ignoring it is harmless."""
        return key.endswith(".alpha") and float(factors[key]) == ranks.get(key.removesuffix(".alpha"))

    _refuse_any(key for key in factors if not (_FACTOR.fullmatch(key) or is_harmless(key)))
    by_key = {f"{name}.lora_B.weight": rank for name, rank in ranks.items()}
    if part == "transformer":  # or `proj_out` would match each block's too
        by_key = {f"^{key}": rank for key, rank in by_key.items()}
    config = config or utils.get_peft_kwargs(by_key, alphas, factors, is_unet=part == "transformer")
    return {
        name: Layer(
            factors[f"{name}.lora_A.weight"],
            factors[f"{name}.lora_B.weight"],
            factors.get(f"{name}.lora_B.bias"),
            _alpha(config, name) / rank ** (0.5 if config.get("use_rslora") else 1),
        )
        for name, rank in ranks.items()
    }


def _alpha(config: Config, layer: str) -> float:
    """Return a layer's alpha.

    As in PEFT, the first pattern that ends its name decides, and the default is 8.
    """
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return float(next(matching, config.get("lora_alpha", 8)))


def _refuse_any(keys: Iterable[str]) -> None:
    if unapplied := list(keys):
        raise BadInput(
            f"{listed(unapplied)} would not be applied; remove such tensors from the file, or fuse it in "
            "diffusers and give the saved pipeline as model.checkpoint"
        )


def _kind(key: str) -> str | None:
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, key)), None)


def _under(part: str, named: Config) -> Config:
    return {key.removeprefix(f"{part}."): x for key, x in named.items() if key.startswith(f"{part}.")}
