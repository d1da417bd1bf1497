"""From a prompt to the tensors that condition a model, outside the timed region."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from workloads import seeded
from workloads.base import Rank
from workloads.diffusion import checkpoint
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.spec import Config


def encode_prompt(adapter: type[Adapter], config: Config, rank: Rank) -> Tensors:
    """On the CPU. Rank 0 alone loads the text encoders, and lets go of them before this returns."""
    model = config["model"]
    if model["checkpoint"] is None:
        return adapter.stand_in(config)

    def encode() -> Tensors:
        prompt = adapter.encode(_text_pipeline(model, rank), config) if rank.index == 0 else {}
        return rank.broadcast({name: tensor.cpu() for name, tensor in prompt.items()})

    return rank.shelf.get("prompt", repr((model, config["workload"], rank.dtype)), encode)


def _text_pipeline(model: Config, rank: Rank) -> Any:
    folder = checkpoint.folder(model["checkpoint"], model["revision"])
    kind = getattr(diffusers, model["pipelines"][0])
    return kind.from_pretrained(folder, transformer=None, vae=None, torch_dtype=rank.dtype).to(rank.device)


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
