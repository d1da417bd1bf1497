"""This module defines tensors that are read on demand, and runs diffusers' converters on them unread."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parallel.torch_internals import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Lazy:
    """A Lazy describes a stored tensor, and reads it when asked."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    sources: frozenset[str]  # the stored tensors that it is made from
    read_range: Callable[[int, int], Tensor] | None = None  # reads a range of the flat tensor, and no more

    def __getitem__(self, index: Any) -> Tensor:
        """Read a slice, as from one of safetensors' slices, so that transformers accepts a Lazy too."""
        return self.read()[index]

    def values(self, start: int, stop: int) -> Tensor:
        """Read a range of the flattened tensor."""
        return self.read_range(start, stop) if self.read_range else self.read().flatten()[start:stop]


def convert(converter: Callable[[dict[str, Tensor]], Any], stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Run a converter of state dicts on shapes alone. Reading a result replays the steps that made it.

    A tensor that the converter leaves alone keeps its name. One that it takes out and discards is dropped.
    """
    shapes = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in stored.items()}
    with Recorder({shapes[name]: stored[name] for name in stored}) as recorder:
        converted = converter(shapes)
    results = {name: recorder.made[x] for name, x in converted.items()}
    used = frozenset().union(*(x.sources for x in results.values()))
    left = {name: recorder.made[x] for name, x in shapes.items()}
    return {name: x for name, x in left.items() if not x.sources <= used} | results


class Recorder(TorchFunctionMode):
    """A Recorder notes how each tensor is computed from the given ones. It keeps all of them alive."""

    def __init__(self, given: dict[Tensor, Lazy]) -> None:
        super().__init__()
        self.made = given

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **(kwargs or {}))
        results = [(n, x) for n, x in enumerate(tree_leaves(out)) if isinstance(x, Tensor)]
        if results:
            inputs = tree_map_only(Tensor, lambda x: self.made.get(x, x), (args, kwargs or {}))
            sources = frozenset().union(*(x.sources for x in tree_leaves(inputs) if isinstance(x, Lazy)))
            for number, x in results:
                self.made[x] = Lazy(x.shape, x.dtype, partial(_replay, function, inputs, number), sources)
        return out


def _replay(function: Any, inputs: Any, number: int) -> Tensor:
    args, kwargs = tree_map_only(Lazy, lambda x: x.read(), inputs)
    return tree_leaves(function(*args, **kwargs))[number]
