"""This module turns prompts into the tensors that condition a model, outside the timed runs."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor, nn

from workloads import memory, seeded
from workloads.base import Rank
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.encoders import encoders_of, keep_off_gpu
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import text_encoders
from workloads.offloading.host import HostMemory

_TEXT_STEP = 32
_KEPT_PROMPTS = 16  # a few MB each, so that a sweep that returns to one need not load anything


class _Spool:
    """A _Spool keeps encoded prompts in a temporary file, so that memory does not grow with their number."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (it goes with this object)
        self._spans: list[tuple[int, int]] = []

    def add(self, tensors: Tensors) -> None:
        content = save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(content)
        self._spans.append((start, len(content)))

    def __getitem__(self, index: int) -> Tensors:
        start, size = self._spans[index]
        self._file.seek(start)
        return load(self._file.read(size))


class _Encoded(NamedTuple):
    """_Encoded holds a point's encoded prompts. Only rank 0 has more than the first."""

    first: Tensors
    others: _Spool | None = None
    seconds: float | None = None  # the time that encoding the first prompt took
    gpu_bytes: int = 0  # what the encoders need on a GPU


def encode_prompt(adapter: type[Adapter], config: DiffusionConfig, rank: Rank, weights: str) -> Tensors:
    """Return the prompt's tensors, on the CPU.

    Only rank 0 loads the text encoders, and it frees them at once.

    An earlier point's transformer is freed first, so that whether a point fits does not depend on its order.
    `weights` identifies the encoders' weights. Encoded prompts are kept for as long as it stays the same.
    """
    if config.model.checkpoint is None or config.workload.prompt is None:
        return adapter.stand_in(config)
    return _encoded(adapter, config, rank, weights).first


def encoding_seconds(
    adapter: type[Adapter], config: DiffusionConfig, rank: Rank, weights: str
) -> float | None:
    """Return, on rank 0, how long the text encoders took for the prompt, or None if they were not loaded."""
    if config.workload.prompt is None:  # the model takes a class, and no text
        return 0.0
    if config.model.checkpoint is not None:
        return _encoded(adapter, config, rank, weights).seconds
    if not config.model.trained:
        return None
    start = time.perf_counter()
    adapter.stand_in(config)  # the shipped weights were trained on these, so this is their text encoder
    return time.perf_counter() - start


def encoders_bytes(adapter: type[Adapter], config: DiffusionConfig, rank: Rank, weights: str) -> int:
    """Return, on rank 0, the GPU memory that the text encoders need. Under `offload` it is a layer's."""
    if config.model.checkpoint is None or config.workload.prompt is None:
        return 0
    return _encoded(adapter, config, rank, weights).gpu_bytes


def other_prompts(
    adapter: type[Adapter], config: DiffusionConfig, rank: Rank, weights: str
) -> Iterator[Tensors]:
    """Yield the tensors of each later prompt of `workload.prompts`. Every rank must take all of them."""
    for index, other in enumerate(_others(config)):
        if config.model.checkpoint is None:
            yield adapter.stand_in(other)
        else:
            spool = _encoded(adapter, config, rank, weights).others
            yield rank.broadcast(spool and spool[index])


def _others(config: DiffusionConfig) -> Iterator[DiffusionConfig]:
    for prompt in (config.workload.prompt_list or [])[1:]:
        yield config | {"workload": config.workload | {"prompt": prompt}}


def _encoded(adapter: type[Adapter], config: DiffusionConfig, rank: Rank, weights: str) -> _Encoded:
    workload = config.workload

    def encode() -> _Encoded:
        rank.shelf.drop_unless("weights", None)
        if rank.world_size > 1:
            rank.gather(None)  # the others may share rank 0's device
        found = _encode_all(adapter, config, rank) if rank.index == 0 else _Encoded({})
        memory.release()
        return found._replace(first=rank.broadcast(found.first))

    encoded: dict[str, _Encoded] = rank.shelf.get("prompt", weights, dict)
    prompts = workload.prompt, workload.prompt_list, negative_prompt(config)
    text = repr([prompts, workload.text_tokens, bool(config.offload)])
    if text not in encoded:
        if len(encoded) == _KEPT_PROMPTS:
            del encoded[next(iter(encoded))]
        encoded[text] = encode()
    return encoded[text]


def _encode_all(adapter: type[Adapter], config: DiffusionConfig, rank: Rank) -> _Encoded:
    """Encode on the rank's device, or on the CPU if the encoders do not fit there."""
    if rank.device.type != "cpu":
        with suppress(torch.OutOfMemoryError):
            return _encode_on(rank.device, adapter, config, rank)
        memory.release()
        print("The text encoders do not fit on the GPU, so the prompts are encoded on the CPU")
    return _encode_on(torch.device("cpu"), adapter, config, rank)


def _encode_on(device: torch.device, adapter: type[Adapter], config: DiffusionConfig, rank: Rank) -> _Encoded:
    encoders = text_encoders.load(config.model, torch.device("cpu") if config.offload else device, rank.dtype)
    parts = nn.ModuleList(encoders_of(encoders))
    held = 0 if config.offload else sum(weight.nbytes for weight in parts.parameters())
    if config.offload:  # as `parallelize` runs them
        keep_off_gpu(encoders, HostMemory.unshared())
        encoders.to(device, silence_dtype_warnings=True)
    spool = None
    for other in _others(config):
        spool = spool or _Spool(rank.directory.parents[1])  # /tmp may be memory
        spool.add(adapter.encode(encoders, other))

    def encode() -> Tensors:
        # Copying to the CPU waits for the device, so the clock sees all of the work.
        return {name: tensor.cpu() for name, tensor in adapter.encode(encoders, config).items()}

    if device.type == "cuda":
        encode()  # the first call on a GPU loads its kernels
    start = time.perf_counter()
    first, growth = memory.with_growth(device, encode)
    return _Encoded(first, spool, time.perf_counter() - start, held + growth)


def negative_prompt(config: DiffusionConfig) -> str:
    """Return the text of the unconditional branch."""
    return config.workload.negative_prompt or ""


def stand_in_text(config: DiffusionConfig, width: int, pooled_width: int | None = None) -> Tensors:
    """Return seeded embeddings in place of a text encoder's, for a model that takes no mask.

    The result has `words`, and with `pooled_width` also one `pooled` vector for each prompt.
    """
    prompt, length = config.workload.prompt, config.workload.text_tokens
    text = {"words": stand_in_words(prompt, length, width, negative_prompt(config))[0]}
    if pooled_width:
        words, mask = stand_in_words(prompt, length, pooled_width, negative_prompt(config))
        text["pooled"] = words.sum(1) / mask.sum(1, keepdim=True).sqrt()
    return text


def stand_in_texts(config: DiffusionConfig, width: int) -> list[Tensor]:
    """Return seeded embeddings of the negative prompt and of the prompt, each without padding."""
    workload = config.workload
    words, mask = stand_in_words(workload.prompt, workload.text_tokens, width, negative_prompt(config))
    return [text[kept.bool()] for text, kept in zip(words, mask, strict=True)]


def padded(texts: Sequence[Tensor], multiple: int = 1) -> Tensors:
    """Pad texts of [token, width] to one length, a multiple of `multiple`.

    Return their `words` and `mask`.
    """
    length = -(-max(map(len, texts)) // multiple) * multiple
    return {
        "words": torch.stack([F.pad(words, (0, 0, 0, length - len(words))) for words in texts]),
        "mask": torch.stack([torch.arange(length) < len(words) for words in texts]),
    }


def stand_in_words(prompt: str, length: int, width: int, negative: str = "") -> tuple[Tensor, Tensor]:
    """Return seeded embeddings [2, length, width] of `negative` and of `prompt`, and their mask.

    A word's vector depends on its place too, so that a model trained on these can tell word order.
    """
    cpu = torch.device("cpu")
    words, mask = torch.zeros(2, length, width), torch.zeros(2, length, dtype=torch.int64)
    for row, text in enumerate([negative, prompt]):
        for place, word in enumerate([*text.lower().split()[: length - 1], "</s>"]):
            words[row, place] = sum(seeded.uniform(key, [width], cpu) for key in (word, f"place {place}"))
            mask[row, place] = 1
    return words / 2**0.5, mask


def to_usual_length(prompt: Tensors) -> Tensors:
    """Cut or pad masked `words` to a multiple of 32 tokens, as each length is compiled anew."""
    words = prompt["words"]
    mask = prompt.get("mask", words.new_ones(words.shape[:2])).bool()
    used = int((mask.any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max())
    more = max(-(-used // _TEXT_STEP), 1) * _TEXT_STEP - mask.shape[1]  # below zero, `pad` cuts
    return prompt | {"words": F.pad(words, (0, 0, 0, more)), "mask": F.pad(mask, (0, more))}
