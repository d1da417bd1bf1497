"""A function of tensors as a CUDA graph."""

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
    """A graph reads fixed addresses, so each call's inputs are copied to them. They keep their `kinds_of`."""

    def __init__(self, run: Callable[..., T], traffic: Traffic, pool: Any = None) -> None:
        self._run, self._traffic, self._pool = run, traffic, pool
        self.graph: Graphed[T] | None = None
        self._constant: Any = None
        _replays.add(self)

    def __call__(self, *inputs: Any, constant: Any) -> T:
        """`constant`, the last argument, is changed by nobody, and so copied only when it is another."""
        given = (*inputs, constant)
        if self.graph is None:
            self._own = tree_map_only(
                Tensor, partial(torch.clone, memory_format=torch.contiguous_format), given
            )
            self.graph = Graphed(partial(self._run, *self._own), self._traffic, self._pool)
        else:
            new = len(inputs) + (constant is not self._constant)
            for own, x in zip(_tensors(self._own[:new]), _tensors(given[:new]), strict=True):
                own.copy_(x)
        self._constant = constant
        # The next replay writes over the result, and a scheduler or a cache may keep it.
        return tree_map_only(Tensor, torch.clone, self.graph())

    @property
    def peak_bytes(self) -> int:
        return self.graph.peak_bytes if self.graph else 0


def kinds_of(nest: Any) -> Hashable:
    return tuple((x.shape, x.dtype) for x in _tensors(nest))


def _tensors(nest: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]


_replays: WeakSet[Replay[Any]] = WeakSet()


@atexit.register
def _drop_graphs() -> None:
    """NCCL would wait for ever to close a communicator that a live graph uses."""
    for replay in _replays:
        replay.graph = None
