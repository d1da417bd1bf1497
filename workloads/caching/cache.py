"""This module wraps the loop over the blocks. A method says when to skip them, and what to add instead."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from parallel.mesh import Mesh
from workloads.caching.keys import METHODS, SCRIPT
from workloads.config import CacheSchema
from workloads.spec import locate

Streams = tuple[Tensor, Tensor | None]  # the image's hidden states, and the joint text's
RunBlocks = Callable[[range, Tensor, Tensor | None], Streams]


class Cache:
    """A Cache takes one batch through the blocks at each step of one generation. This base skips nothing.

    It keeps only this rank's tokens, separately for each sample and guidance branch.
    """

    def __init__(self, keys: CacheSchema, blocks: int, mesh: Mesh) -> None:
        self.keys, self.blocks, self.mesh = keys, range(blocks), mesh
        self.step = self.blocks_run = 0

    def __call__(self, run: RunBlocks, hidden: Tensor, text: Tensor | None) -> Streams:
        def counted(blocks: range, hidden: Tensor, text: Tensor | None) -> Streams:
            self.blocks_run += len(blocks)
            return run(blocks, hidden, text) if blocks else (hidden, text)

        streams = self._take_step(counted, hidden, text)
        self.step += 1
        return streams

    @property
    def blocks_due(self) -> int:
        """The number of blocks that would have run so far with no cache."""
        return self.step * len(self.blocks)

    def _take_step(self, run: RunBlocks, hidden: Tensor, text: Tensor | None) -> Streams:
        return run(self.blocks, hidden, text)


class Skipping(Cache, ABC):
    """Skipping remembers the residual, which is what the blocks add to the image.

    It keeps none for the text, because the head does not read the text.
    """

    PROBES: ClassVar[int] = 0  # the first blocks, which run at every step

    def _take_step(self, run: RunBlocks, hidden: Tensor, text: Tensor | None) -> Streams:
        probed, text = run(self.blocks[: self.PROBES], hidden, text)
        skips = self.skips(hidden, probed)
        if self.keys[SCRIPT][self.step] if SCRIPT in self.keys else skips:
            return probed + self.predict(), text
        out, text = run(self.blocks[self.PROBES :], probed, text)
        self.remember(out - probed)
        return out, text

    @abstractmethod
    def skips(self, before: Tensor, probed: Tensor) -> bool:
        """Decide whether to skip, from the states before and after the probes. All ranks must agree."""

    def remember(self, residual: Tensor) -> None:
        self._residual = residual

    def predict(self) -> Tensor:
        return self._residual


def new_cache(keys: CacheSchema, blocks: int, mesh: Mesh) -> Cache:
    kind: type[Cache] = locate(METHODS[keys.name].target)
    return kind(keys, blocks, mesh)
