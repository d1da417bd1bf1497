"""This module holds the parts of one step on one rank: `embed`, the blocks, and `predict`.

A sweep's loop and a deployed pipeline both make their steps of these parts. PipeFusion sends the hidden
states to another rank between them, and a step cache decides which blocks run.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from parallel import cfg
from parallel.attention import Attention
from parallel.comm import Group
from parallel.tokens import Piece, Tokens
from workloads.caching.cache import Streams
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.engine.attention import ModelAttention
from workloads.runtime.replay import Replay, kinds_of

_GRAPHS_KEPT = 8  # two block ranges, for each of two guidance branches, dense and sparse


def attach(model: Adapter, attention: Attention) -> None:
    """Route the blocks' self-attention through this layout's, until another is attached."""
    for block in model.modules:
        model.attach(block, attention.layer)


def embed(model: Adapter, tokens: Tokens, latent: Tensor, positions: Any, context: Tensors) -> Streams:
    """Return the first block's inputs. `latent` holds this rank's image tokens."""
    hidden = model.embed(latent, positions)
    if "text" not in context:
        return hidden, None
    return hidden, context["text"][:, tokens.text.start : tokens.text.stop].contiguous()


def run_blocks(
    model: Adapter,
    blocks: Sequence[int],
    context: Tensors,
    hidden: Tensor,
    text: Tensor | None,
    positions: Any,
) -> Streams:
    """Take the hidden states through the blocks that have these indices."""
    for index, _ in model.each_block(blocks):
        hidden, text = model.block(index, hidden, text, positions, context)
    return hidden, text


def predict(
    model: Adapter, piece: Piece, halves: Group, samples: int, hidden: Tensor, context: Tensors
) -> Tensor:
    """Apply the head, and gather all of the piece's tokens as [guidance branch, sample, token, channel]."""
    return cfg.all_branches(halves, piece.gather(model.head(hidden, context)), samples)


class BlockRanges:
    """BlockRanges runs the ranges of blocks that a step cache asks for.

    With `graphed`, each range is a CUDA graph, so that the host can decide between them.
    """

    def __init__(
        self, model: Adapter, attention: ModelAttention, graphed: bool = False, pool: Any = None
    ) -> None:
        self._model, self._attention, self.graphed, self._pool = model, attention, graphed, pool
        self._replay = lru_cache(_GRAPHS_KEPT)(self._new_replay) if graphed else None
        self.peak_bytes = 0  # while any was captured

    def __call__(
        self, positions: Any, context: Tensors, blocks: range, hidden: Tensor, text: Tensor | None
    ) -> Streams:
        inputs = context, hidden, text
        if self._replay is None:
            return run_blocks(self._model, blocks, *inputs, positions)
        replay = self._replay(blocks, self._attention.is_sparse, kinds_of([inputs, positions]))
        streams = replay(*inputs, constant=positions)
        self.peak_bytes = max(self.peak_bytes, replay.peak_bytes)
        return streams

    def _new_replay(self, blocks: range, _sparse: bool, _kinds: Hashable) -> Replay[Streams]:
        return Replay(partial(run_blocks, self._model, blocks), self._attention.mesh.traffic, self._pool)
