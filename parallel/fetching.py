"""This module fetches each block's weights just before its use, for FSDP and for offloading.

torch's FSDP and diffusers' offloading fetch in hooks on a module's call. But our blocks run as compiled
functions, and are read outside their call too.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.comm import Transfer

ALIGNMENT = 128  # in elements, so that kernels meet a fetched matrix as aligned as a separate tensor


class Source(nn.Module, ABC):
    """A Source keeps a block's matrices somewhere else, laid end to end, and becomes part of the block.

    The layers hold None except within `holding`. Biases and norms stay in the block: they are a thousandth of
    it, and some are kept in float32. So do the layers that are `shared` with code outside the blocks.
    """

    stays = False  # whether the matrices stay on the device once they have arrived
    kept: Tensor | None  # the matrices, while they stay

    def __init__(self, block: nn.Module, shared: Container[nn.Module]) -> None:
        super().__init__()
        weighted: list[Any] = [
            layer
            for layer in block.modules()
            if layer not in shared and "weight" in dict(layer.named_parameters(recurse=False))
        ]
        dtype = max((layer.weight for layer in weighted), key=Tensor.numel).dtype
        self._layers = [layer for layer in weighted if layer.weight.ndim > 1 and layer.weight.dtype == dtype]
        self._shapes = [layer.weight.shape for layer in self._layers]
        self.register_buffer("kept", None, persistent=False)
        with torch.no_grad():  # autograd's record of the copy would keep the original matrices alive
            self.store(torch.cat([padded(layer.weight.flatten(), ALIGNMENT) for layer in self._layers]))
        self._forget()
        block.weight_source = self

    @abstractmethod
    def store(self, whole: Tensor) -> None:
        """Put the matrices away. This is called once, as the source is built."""

    @abstractmethod
    def fetch(self) -> Transfer[Tensor]:
        """Start bringing the matrices to the device."""

    @contextmanager
    def holding(self, whole: Tensor) -> Iterator[None]:
        """Give the layers their matrices, as views of `whole`."""
        self.kept = whole if self.stays else None
        start = 0
        for layer, shape in zip(self._layers, self._shapes, strict=True):
            matrix = whole.narrow(0, start, shape.numel()).view(shape)
            layer.weight = nn.Parameter(matrix, requires_grad=False)
            start += shape.numel() + -shape.numel() % ALIGNMENT
        try:
            yield
        finally:
            self._forget()

    def _forget(self) -> None:
        for layer in self._layers:
            layer.weight = None


def source_of(block: nn.Module) -> Source | None:
    """Return where a block's matrices are fetched from, or None if the block holds them itself."""
    return getattr(block, "weight_source", None)


def in_turn(blocks: Sequence[Any]) -> Generator[Any, None, None]:
    """Yield each block, which has its whole weights until the next is asked for.

    Meanwhile, the next block that lacks its weights fetches them.
    """
    sources = list(map(source_of, blocks))
    absent = deque(source for source in sources if source is not None and source.kept is None)
    arriving = [absent.popleft().fetch()] if absent else []
    for block, source in zip(blocks, sources, strict=True):
        if source is None:
            yield block
            continue
        with source.holding(arriving.pop().wait() if source.kept is None else source.kept):
            if absent and not arriving:
                arriving.append(absent.popleft().fetch())
            yield block


def held_bytes(model: nn.Module) -> int:
    """Return the bytes of the weights that a model holds between its passes."""
    kept = [layer.kept for layer in model.modules() if isinstance(layer, Source) and layer.kept is not None]
    return sum(weight.nbytes for weight in (*model.parameters(), *kept))


def padded(flat: Tensor, multiple: int) -> Tensor:
    """Return a flat tensor with zeros appended, so that its length is a multiple of `multiple`."""
    missing = -len(flat) % multiple
    return F.pad(flat, (0, missing)) if missing else flat
