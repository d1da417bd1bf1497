"""This module finds and reads a GPT-2 checkpoint's config, tokenizer and files, without importing torch."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from results.store.records import one_line
from workloads import hub
from workloads.spec import BadInput, Config

ACTIVATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}

# These are the defaults that transformers uses for keys that a config.json leaves out.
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
_KEY = "workload.checkpoint"
_KNOWN = re.compile(r"(wte|wpe|ln_f|lm_head|h\.(?P<block>\d+)\.(ln_[12]|attn|mlp))\.")
_SMALL_FILES = ("config.json", "tokenizer.json", "vocab.json", "merges.txt")


def resolve(name: str, revision: str | None) -> tuple[str, str | None]:
    """Return a checkpoint's absolute path, or its hub id and the commit that every rank will load."""
    source = hub.locate_model(_KEY, name, revision, "config.json")
    hub.download_matching(source, *_SMALL_FILES)
    return source.name, source.revision


@cache
def fetch(name: str, revision: str | None) -> None:
    """Download the weights. Raise `BadInput` if they are missing, truncated or quantized."""
    files = weight_files(hub.download_matching(hub.Source(_KEY, name, revision), "model*.safetensors"))
    if not files:
        raise BadInput(f"{_KEY}={name} has no model.safetensors")
    keys: list[str] = []
    for path in files:
        keys += _tensor_names(name, path)
    layers = tuple(key.removesuffix("weight") for key in keys if key.endswith(".weight"))
    for key in keys:
        if key.startswith(layers) and not key.endswith((".weight", ".bias")):  # such as a weight's scale
            raise BadInput(f"{_KEY}={name} has {key}, which GPT-2 does not read; use plain weights")
    blocks = read_config(folder(name, revision))["n_layer"]
    matches = {key: _KNOWN.match(key.removeprefix("transformer.")) for key in keys}
    unread = [key for key, match in matches.items() if not match or int(match["block"] or 0) >= blocks]
    if unread:
        listed = one_line(", ".join(unread), 200)
        print(f"note: {_KEY}={name}: GPT-2 has no use for these stored tensors: {listed}", file=sys.stderr)


def _tensor_names(name: str, path: Path) -> list[str]:
    try:
        with safe_open(path, "np", backend="pread") as file:
            return file.keys()
    except (OSError, SafetensorError):
        raise BadInput(f"{_KEY}={name}: {path.name} is cut short, unreadable or a Git LFS pointer") from None


def folder(name: str, revision: str | None) -> Path:
    """Return the local folder of a resolved checkpoint, without using the network."""
    return hub.Source(_KEY, name, revision).local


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
    """Load the checkpoint's tokenizer with the `tokenizers` library.

    Loading it with transformers would import torch, which planning must not do.
    """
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
    """Return the prompt's token ids. An empty prompt gives the beginning-of-text token."""
    text = prompt.encode(errors="replace").decode()
    return tokenizer(where).encode(text).ids or [read_config(where)["bos_token_id"]]
