"""This module runs a function of tensors as a CUDA graph, with new inputs at each call."""

import atexit
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from parallel.comm import Traffic
from parallel.torch_internals import tree_leaves, tree_map_only
from workloads.runtime.tuning import Graphed

T = TypeVar("T")


class Replay(Generic[T]):
    """A Replay captures a function as a CUDA graph at its first call, and replays the graph afterwards.

    A graph reads fixed addresses, so each call's inputs are copied there. Their shapes and dtypes must not
    change.
    """

    def __init__(self, run: Callable[..., T], traffic: Traffic, pool: Any = None) -> None:
        self._run, self._traffic, self._pool = run, traffic, pool
        self.graph: Graphed[T] | None = None
        self._constant: Any = None
        _replays.add(self)

    def __call__(self, *inputs: Any, constant: Any) -> T:
        """Run the function on `inputs` and `constant`.

        Nothing may modify `constant` in place, since it is copied only when a different object is passed.
        """
        given = (*inputs, constant)
        if self.graph is None:
            clone = partial(torch.clone, memory_format=torch.contiguous_format)
            self._buffers = tree_map_only(Tensor, clone, given)
            self.graph = Graphed(partial(self._run, *self._buffers), self._traffic, self._pool)
        else:
            changed = inputs if constant is self._constant else given
            buffers = self._buffers[: len(changed)]
            for buffer, tensor in zip(_tensors(buffers), _tensors(changed), strict=True):
                buffer.copy_(tensor)
        self._constant = constant
        # The next replay writes over the result, and a scheduler or a cache may keep it.
        return tree_map_only(Tensor, torch.clone, self.graph())

    @property
    def peak_bytes(self) -> int:
        return self.graph.peak_bytes if self.graph else 0


def kinds_of(nest: Any) -> Hashable:
    """Return the shapes and dtypes of the tensors in a nested structure."""
    return tuple((x.shape, x.dtype) for x in _tensors(nest))


def _tensors(nest: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]


_replays: WeakSet[Replay[Any]] = WeakSet()


@atexit.register
def _drop_graphs() -> None:
    """Free all graphs at exit. NCCL would wait for ever to close a communicator that a graph still uses."""
    for replay in _replays:
        replay.graph = None
