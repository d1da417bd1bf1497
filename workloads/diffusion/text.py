"""From a prompt to the tensors that condition a model, outside the timed region."""

import torch
from torch import Tensor

from workloads import memory, seeded
from workloads.base import Rank
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import text_encoders

_KEPT_PROMPTS = 16  # a few MB each, so that a sweep that returns to one need not load anything


def encode_prompt(adapter: type[Adapter], config: DiffusionConfig, rank: Rank) -> Tensors:
    """The prompt's tensors, on the CPU. Rank 0 alone loads the text encoders, and frees them at once.

    An earlier point's transformer goes first, so that whether a point fits does not depend on its order.
    """
    model = config.model
    if model.checkpoint is None or config.workload.prompt is None:
        return adapter.stand_in(config)

    def encode() -> Tensors:
        rank.shelf.drop_unless("weights", None)
        if rank.world_size > 1:
            rank.gather(None)  # the others may share rank 0's device
        prompt: Tensors = {}
        if rank.index == 0:
            prompt = adapter.encode(text_encoders.load(model, rank.device, rank.dtype), config)
        memory.release()
        return rank.broadcast({name: tensor.cpu() for name, tensor in prompt.items()})

    encoded: dict[tuple[str, str, int], Tensors] = rank.shelf.get("prompt", repr((model, rank.dtype)), dict)
    text = config.workload.prompt, negative_prompt(config), config.workload.text_tokens
    if text not in encoded:
        if len(encoded) == _KEPT_PROMPTS:
            del encoded[next(iter(encoded))]
        encoded[text] = encode()
    return encoded[text]


def negative_prompt(config: DiffusionConfig) -> str:
    """The text of the unconditional branch."""
    return config.workload.negative_prompt or ""


def stand_in_text(config: DiffusionConfig, width: int, pooled_width: int | None = None) -> Tensors:
    """Seeded embeddings in place of a text encoder's.

    For a model that takes no mask: `words`, and if asked one `pooled` vector for each prompt.
    """
    prompt, length = config.workload.prompt, config.workload.text_tokens
    text = {"words": stand_in_words(prompt, length, width, negative_prompt(config))[0]}
    if pooled_width:
        words, mask = stand_in_words(prompt, length, pooled_width, negative_prompt(config))
        text["pooled"] = words.sum(1) / mask.sum(1, keepdim=True).sqrt()
    return text


def stand_in_words(prompt: str, length: int, width: int, negative: str = "") -> tuple[Tensor, Tensor]:
    """Embeddings [2, length, width] of `negative` and of `prompt`, and their mask: a seeded vector a word.

    A word's vector depends on its place too, so that a model trained on these can tell word order.
    """
    cpu = torch.device("cpu")
    words, mask = torch.zeros(2, length, width), torch.zeros(2, length, dtype=torch.int64)
    for row, text in enumerate([negative, prompt]):
        for place, word in enumerate([*text.lower().split()[: length - 1], "</s>"]):
            words[row, place] = sum(seeded.uniform(key, [width], cpu) for key in (word, f"place {place}"))
            mask[row, place] = 1
    return words / 2**0.5, mask
