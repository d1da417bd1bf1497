"""The one mechanism around the block loop. A method says when to skip, and what to add in place of blocks."""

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
    """Takes one batch through the blocks, step after step of one generation. This one skips nothing.

    It keeps a rank's own tokens only, and each sample and guidance branch has its own row of them.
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
        """How many would have run with no cache."""
        return self.step * len(self.blocks)

    def _take_step(self, run: RunBlocks, hidden: Tensor, text: Tensor | None) -> Streams:
        return run(self.blocks, hidden, text)


class Skipping(Cache, ABC):
    """Remembers the residual: what the blocks add to the image. The head reads no text, so none is kept."""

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
        """Given the hidden states before the probes and after. Every rank must give the same answer."""

    def remember(self, residual: Tensor) -> None:
        self._residual = residual

    def predict(self) -> Tensor:
        return self._residual


def new_cache(keys: CacheSchema, blocks: int, mesh: Mesh) -> Cache:
    kind: type[Cache] = locate(METHODS[keys.name].target)
    return kind(keys, blocks, mesh)
