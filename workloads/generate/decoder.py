"""This module holds a rank's generation loop. Its state is in fixed tensors, so no step waits for the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parallel.comm import Traffic
from workloads.generate.model import GPT2
from workloads.runtime.tuning import Graphed, compiled


@dataclass(frozen=True)
class Sampler:
    """A sampler draws the next token. Like transformers, it applies temperature, then top-k, then top-p."""

    temperature: float
    top_k: int
    top_p: float

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Return token ids of shape [batch, 1].

        `uniform` holds random numbers in [0, 1) of the same shape. Ranks that share them draw the same
        tokens.
        """
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        best, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        # Subtract the largest logit, so that a tiny temperature cannot overflow.
        chances = ((best - best[:, :1]).double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        ends = chances.cumsum(-1)
        return ids.gather(-1, (ends < uniform * ends[:, -1:]).sum(-1, keepdim=True))


class Decoder:
    """A decoder continues a prompt. `uniforms` has a random number for each [sample, new token]."""

    def __init__(self, model: GPT2, prompt: list[int], uniforms: Tensor, sampler: Sampler) -> None:
        self.model = model
        self.uniforms = uniforms
        self.sampler = sampler
        self.start = len(prompt)
        batch, new = uniforms.shape
        device = uniforms.device
        self.tokens = torch.tensor(prompt + [0] * new, device=device).repeat(batch, 1)
        self.new_tokens = self.tokens[:, self.start :]
        self.caches = model.new_caches(batch, self.start + new - 1)  # the last token is never read
        self._prompt_positions = torch.arange(self.start, device=device)
        self._position = torch.zeros(1, dtype=torch.long, device=device)

        self._blocks: Sequence[Callable[..., Tensor]] = list(model.h)
        self._prefill: Callable[[], Tensor] = lambda: self._advance(self._prompt_positions, list(model.h))
        self._decode: Callable[[], Tensor] = lambda: self._advance(self._position, self._blocks)
        self.graphs: list[Graphed[Tensor]] = []

    def compile(self) -> None:
        """Compile the decode step. The prefill runs only once, and would double the compile time."""
        self._blocks = [compiled(block.forward) for block in self.model.h]

    def graph(self, traffic: Traffic) -> None:
        self.graphs = [Graphed(self._prefill, traffic), Graphed(self._decode, traffic)]
        self._prefill, self._decode = self.graphs

    def step(self, index: int) -> Tensor:
        """Write new token `index` and return its logits, which are valid until the next step."""
        if index == 0:
            return self._prefill()
        # The position is set outside the step, because capturing a CUDA graph runs the step twice.
        self._position.fill_(self.start + index - 1)
        return self._decode()

    def _advance(self, positions: Tensor, blocks: Sequence[Callable[..., Tensor]]) -> Tensor:
        logits = self.model(self.tokens.index_select(1, positions), positions, self.caches, blocks)
        following = positions[-1:] + 1
        drawn = self.sampler(logits, self.uniforms.index_select(1, following - self.start))
        self.tokens.index_copy_(1, following, drawn)
        return logits
