"""Runs a stretch of a model's blocks: the unit that a step cache runs or skips."""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from parallel.comm import Traffic
from workloads.caching.cache import Streams
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.runtime.replay import Replay, kinds_of

_GRAPHS_KEPT = 4  # two stretches, for each of two guidance branches


class Stretches:
    """With `graphed`, each stretch is a CUDA graph, so that the host can decide between them."""

    def __init__(self, model: Adapter, traffic: Traffic, graphed: bool = False, pool: Any = None) -> None:
        self._model, self._traffic, self.graphed, self._pool = model, traffic, graphed, pool
        self._replay = lru_cache(_GRAPHS_KEPT)(self._new_replay) if graphed else None
        self.peak_bytes = 0  # while any was captured

    def __call__(
        self, positions: Any, context: Tensors, blocks: range, hidden: Tensor, text: Tensor | None
    ) -> Streams:
        inputs = context, hidden, text
        if self._replay is None:
            return self._run(blocks, *inputs, positions)
        replay = self._replay(blocks, kinds_of([inputs, positions]))
        streams = replay(*inputs, constant=positions)
        self.peak_bytes = max(self.peak_bytes, replay.peak_bytes)
        return streams

    def _new_replay(self, blocks: range, _kinds: Hashable) -> Replay[Streams]:
        return Replay(partial(self._run, blocks), self._traffic, self._pool)

    def _run(
        self, blocks: range, context: Tensors, hidden: Tensor, text: Tensor | None, positions: Any
    ) -> Streams:
        for index, _ in self._model.each_block(blocks):
            hidden, text = self._model.block(index, hidden, text, positions, context)
        return hidden, text
