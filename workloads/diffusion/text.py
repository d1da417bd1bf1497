"""From a prompt to the tensors that condition a model, outside the timed region."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from workloads import memory, seeded
from workloads.base import Rank
from workloads.diffusion import checkpoint, parts
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.spec import Config


def encode_prompt(adapter: type[Adapter], config: Config, rank: Rank) -> Tensors:
    """On the CPU. Rank 0 alone loads the text encoders, and lets go of them before this returns."""
    model = config["model"]
    if model["checkpoint"] is None or config["workload"]["prompt"] is None:
        return adapter.stand_in(config)

    def encode() -> Tensors:
        prompt = adapter.encode(_text_pipeline(model, rank), config) if rank.index == 0 else {}
        memory.release()
        return rank.broadcast({name: tensor.cpu() for name, tensor in prompt.items()})

    text = [config["workload"][key] for key in ("prompt", "text_tokens")]
    return rank.shelf.get("prompt", repr((model, text, rank.dtype)), encode)


def _text_pipeline(model: Config, rank: Rank) -> Any:
    folder = checkpoint.folder(model)
    given: dict[str, Any] = {}
    for part, kind in checkpoint.components(model).items():
        if kind and part.startswith("text_encoder"):  # one by one, as they need not be of one variant
            given[part] = _text_encoder(kind, folder / part, rank.dtype)
        elif not (kind and part.startswith("tokenizer")):
            given[part] = None
    return getattr(diffusers, model["pipelines"][0]).from_pretrained(folder, **given).to(rank.device)


def _text_encoder(kind: str, folder: Path, dtype: torch.dtype) -> Any:
    copy = parts.whole_weights(folder)
    encoder, loading = getattr(transformers, kind).from_pretrained(
        folder, variant=copy.variant, use_safetensors=copy.safetensors, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):  # transformers has made them up
        raise parts.Incomplete(f"{folder} has no tensor {missing[0]} ({len(missing)} missing in all)")
    return encoder


def stand_in_text(config: Config, width: int, pooled_width: int | None = None) -> Tensors:
    """For a model that takes no mask: `words`, and if asked one `pooled` vector for each prompt."""
    prompt, length = config["workload"]["prompt"], config["workload"]["text_tokens"]
    text = {"words": stand_in_words(prompt, length, width)[0]}
    if pooled_width:
        words, mask = stand_in_words(prompt, length, pooled_width)
        text["pooled"] = words.sum(1) / mask.sum(1, keepdim=True).sqrt()
    return text


def stand_in_words(prompt: str, length: int, width: int) -> tuple[Tensor, Tensor]:
    """Embeddings [2, length, width] of no prompt and of `prompt`, and their mask: a seeded vector a word.

    A word's vector depends on its place too, so that a model trained on these can tell word order.
    """
    cpu = torch.device("cpu")
    words, mask = torch.zeros(2, length, width), torch.zeros(2, length, dtype=torch.int64)
    for row, text in enumerate(["", prompt]):
        for place, word in enumerate([*text.lower().split()[: length - 1], "</s>"]):
            words[row, place] = sum(seeded.uniform(key, [width], cpu) for key in (word, f"place {place}"))
            mask[row, place] = 1
    return words / 2**0.5, mask
