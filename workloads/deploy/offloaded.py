"""This module offloads the blocks of a transformer that has no adapter, and whose own `forward` runs them."""

from collections.abc import Callable, Generator, Iterator
from functools import partial, wraps
from typing import Any

from torch import nn

from parallel.fetching import in_turn
from workloads.deploy import alterations
from workloads.diffusion import diffusers_internals
from workloads.offloading.blocks import Offload


def blocks_of(net: Any) -> list[nn.Module]:
    """Return the members of the transformer's lists that diffusers knows as repeated blocks."""
    members = [block for part in net.children() if isinstance(part, nn.ModuleList) for block in part]
    return [block for block in members if type(block).__name__ in diffusers_internals.repeated_blocks(net)]


def why_not(net: Any) -> Iterator[str]:
    """Yield the reasons why this transformer's blocks cannot be offloaded."""
    if not blocks_of(net):
        yield f"offload needs an adapter or _repeated_blocks, and this {type(net).__name__} has neither"
    yield from alterations.of_weights(net, net.parameters())


class OffloadedBlocks:
    """OffloadedBlocks gives each block its weights as it is called, and meanwhile fetches the next one's.

    A model that calls its blocks in another order than it lists them only waits longer.
    """

    def __init__(self, net: Any, offload: Offload) -> None:
        self._blocks = blocks_of(net)
        self._turns: Generator[Any, None, None] = in_turn([])
        self._expected: int | None = None
        for index, block in enumerate(self._blocks):
            offload.take(self._blocks, index, shared=())
            block.forward = wraps(block.forward)(partial(self._run, index, block.forward))

    def _run(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if index != self._expected:
            self.release()
            self._turns = in_turn(self._blocks[index:])
        next(self._turns)
        self._expected = index + 1
        return forward(*args, **kwargs)

    def release(self) -> None:
        """Take the last block's weights away. Call this at the end of each forward pass."""
        self._turns.close()
        self._expected = None
