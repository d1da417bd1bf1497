"""This module computes the blocks' shifts, scales and gates for all the steps of a generation at once.

The layers that give them are over a quarter of a model's weights, and splitting the tokens does not split
their work. Their input depends only on the timestep, so their weights need to be read only once.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.diffusion.adapter import Adapter, Tensors

_MOST_ROWS = 256  # steps × batch. Past that, the table's memory would count beside the weights'


class Modulation(nn.Module):
    """A Modulation wraps a layer whose output may have been computed in advance."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer
        self.ready: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) if self.ready is None else self.ready


def mark(block: nn.Module, adapter: type[Adapter]) -> None:
    """Wrap the block's layers that the adapter lists in `modulations`, so that a `Table` can fill them."""
    for path, layer in list(block.named_modules()):
        if path in vars(adapter).get("modulations", ()):
            block.set_submodule(path, Modulation(layer))


class Table:
    """A Table holds a model's modulation for all timesteps. Unless `wanted`, it computes step by step."""

    def __init__(self, model: Adapter, timesteps: Tensor, batch: int, wanted: bool) -> None:
        self._model, self._timesteps = model, timesteps[:, None].expand(-1, batch)
        wanted &= self._timesteps.numel() <= _MOST_ROWS
        self._at_once = wanted and vars(type(model)).get("modulates_at_once", False)
        modules = (layer for block in model.modules for layer in block.modules())
        self._layers = [layer for layer in modules if isinstance(layer, Modulation)]
        self._outputs: Sequence[Tensor | None] = [None] * len(self._layers)
        self._now = None  # all layers' outputs at one step. A CUDA graph reads them from here
        if wanted and self._layers:
            sizes = [batch * len(modulation.layer.weight) for modulation in self._layers]
            self._now = torch.empty(sum(sizes), dtype=model.dtype, device=model.device)
            self._outputs = [part.view(batch, -1) for part in self._now.split(sizes)]

    def attach(self) -> None:
        for layer, output in zip(self._layers, self._outputs, strict=True):
            layer.ready = output

    def steps(self, context: Tensors) -> Iterator[Tensors]:
        """Yield what `modulate` adds to the context at each step of one generation."""
        moments = self._moments(context)
        if self._now is None:
            return moments
        ahead = list(moments)
        inputs = F.silu(torch.cat([moment["time"] for moment in ahead]))
        rows = torch.cat(
            [modulation.layer(inputs).reshape(len(ahead), -1) for modulation in self._layers], dim=1
        )
        return _in_turn(ahead, rows, self._now)

    def _moments(self, context: Tensors) -> Iterator[Tensors]:
        modulate = partial(self._model.modulate, context)
        if not self._at_once:
            return map(modulate, self._timesteps)
        stacked = torch.vmap(modulate)(self._timesteps)
        return ({name: x[step] for name, x in stacked.items()} for step in range(len(self._timesteps)))


def _in_turn(moments: Sequence[Tensors], rows: Tensor, now: Tensor) -> Iterator[Tensors]:
    for moment, row in zip(moments, rows, strict=True):
        now.copy_(row)
        yield moment
