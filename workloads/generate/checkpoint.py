"""A GPT-2 checkpoint in a folder or on the hub: its config, its tokenizer and its files. No torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from results.records import one_line
from workloads.spec import BadInput, Config

ACTIVATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}

# transformers' own, for what a config.json leaves out.
_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "bos_token_id": 50256,
}
_SMALL_FILES = ("config.json", "tokenizer.json", "vocab.json", "merges.txt")


def resolve(name: str, revision: str | None) -> tuple[str, str | None]:
    """An absolute path; or a hub id, and the commit that every rank will load."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return str(path.resolve()), None
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise BadInput(f"workload.checkpoint={name} is neither a folder nor a hub id such as owner/name")
    return name, _download(name, revision, _SMALL_FILES).name


def fetch(name: str, revision: str | None) -> None:
    where = _download(name, revision, ("model*.safetensors",)) if revision else Path(name)
    if not weight_files(where):
        raise BadInput(f"workload.checkpoint={name} has no model.safetensors")


@cache
def folder(name: str, revision: str | None) -> Path:
    """Where a resolved checkpoint lies. Needs no network."""
    if revision is None:
        return Path(name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision, local_files_only=True)).parent
    except OSError:
        raise BadInput(f"workload.checkpoint={name} has no config.json") from None


def weight_files(where: Path) -> list[Path]:
    return sorted(where.glob("model.safetensors")) or sorted(where.glob("model-*-of-*.safetensors"))


def read_config(where: Path) -> Config:
    try:
        config = _DEFAULTS | json.loads((where / "config.json").read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"workload.checkpoint: {where} has no readable config.json ({error})") from None
    if config.get("model_type") != "gpt2":
        raise BadInput(f"workload.checkpoint is a {config.get('model_type')} model; it must be a gpt2")
    if config["activation_function"] not in ACTIVATIONS:
        raise BadInput(f"workload.checkpoint uses {config['activation_function']}; only GELU is supported")
    return config | {"n_inner": config.get("n_inner") or 4 * config["n_embd"]}


@cache
def tokenizer(where: Path) -> Any:
    """transformers would import torch, which a plan does without."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    try:
        if (where / "tokenizer.json").exists():
            found = Tokenizer.from_file(str(where / "tokenizer.json"))
        else:
            found = ByteLevelBPETokenizer(str(where / "vocab.json"), str(where / "merges.txt"))
            found.add_special_tokens(["<|endoftext|>"])
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"workload.checkpoint: {where} has no readable tokenizer.json ({error})") from None
    found.no_truncation()
    found.no_padding()
    return found


def prompt_ids(where: Path, prompt: str) -> list[int]:
    """As in transformers, an empty prompt starts from the beginning-of-text token."""
    text = prompt.encode(errors="replace").decode()
    return tokenizer(where).encode(text).ids or [read_config(where)["bos_token_id"]]


@cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        why = one_line(str(error), 200)
        raise BadInput(
            f"workload.checkpoint={name} is no folder, and the hub did not give it: {why}"
        ) from None
