"""This module hides function calls from `torch.compile`.

Exchanges keep Python state, such as byte counts and the last step's keys, that tracing would freeze. Behind
one custom operator they run the same code compiled or not, and a block still compiles as one graph for all
layers.
"""

import itertools
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_live: WeakValueDictionary[int, "Uncompiled"] = WeakValueDictionary()
_keys = itertools.count()


class Uncompiled:
    """Uncompiled wraps a function of tensors that returns a new tensor shaped like the first."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        key = next(_keys)
        _live[key] = self
        # An int would be a constant of the graph, and each layer would compile again.
        self.key = torch.tensor(key, device="cpu")

    def __call__(self, *tensors: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _call(list(tensors), self.key)
        return self.function(*tensors)


class InPlace(Uncompiled):
    """InPlace wraps a function that overwrites its one tensor with its result."""

    def __call__(self, *tensors: Tensor) -> Tensor:
        x = tensors[0].contiguous()
        if torch.compiler.is_compiling():
            _call_in_place(x, self.key)
        else:
            self.function(x)
        return x


@torch.library.custom_op("shardsweep::opaque_in_place", mutates_args=("x",))
def _call_in_place(x: Tensor, key: Tensor) -> None:
    _live[int(key)].function(x)


@torch.library.custom_op("shardsweep::opaque", mutates_args=())
def _call(tensors: list[Tensor], key: Tensor) -> Tensor:
    return _live[int(key)].function(*tensors).contiguous()


@_call.register_fake
def _(tensors: list[Tensor], key: Tensor) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)
