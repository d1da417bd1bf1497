"""What a pipeline's loop would redo at every step: the prompt's projections, and each kernel's launch."""

import atexit
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from parallel.comm import Traffic
from parallel.torch_internals import tree_leaves, tree_map_only, version
from workloads.runtime.tuning import Graphed

T = TypeVar("T")


class Memo(Generic[T]):
    """The results for the last two sets of arguments, one for each CFG branch.

    Comparing values would wait for the device. So a tensor counts as the same while it is the same object
    and has not been written to.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[object, list[Any], T]] = deque(maxlen=2)

    def get(self, key: Hashable, arguments: Mapping[str, Any], make: Callable[[], T]) -> T:
        leaves = tree_leaves(arguments)  # kept with the result, so that no other tensor takes their ids
        marks = key, [*arguments], [(id(x), version(x)) if isinstance(x, Tensor) else x for x in leaves]
        if any(isinstance(x, Tensor) and version(x) is None for x in leaves):
            return make()
        for known, _, result in self._kept:
            if known == marks:
                return result
        self._kept.append((marks, leaves, result := make()))
        return result


class Replay:
    """One step as a CUDA graph. A graph reads fixed addresses, so each call's inputs are copied to them."""

    def __init__(self, run: Callable[..., Tensor], traffic: Traffic) -> None:
        self._run, self._traffic = run, traffic
        self.graph: Graphed[Tensor] | None = None
        self._prepared: Any = None
        _replays.add(self)

    def __call__(self, latent: Tensor, timestep: Tensor, prepared: Any) -> Tensor:
        """`prepared` is a nest of tensors that nobody changes, so it is copied only when it is another."""
        inputs = latent, timestep, prepared
        if self.graph is None:
            self._own = tree_map_only(
                Tensor, partial(torch.clone, memory_format=torch.contiguous_format), inputs
            )
            self.graph = Graphed(partial(self._run, *self._own), self._traffic)
        else:
            new = 2 if prepared is self._prepared else 3
            for own, x in zip(tree_leaves(self._own[:new]), tree_leaves(inputs[:new]), strict=True):
                own.copy_(x)
        self._prepared = prepared
        return self.graph().clone()  # the next replay writes over it, and a scheduler may keep it


_replays: WeakSet[Replay] = WeakSet()


@atexit.register
def _drop_graphs() -> None:
    """NCCL would wait for ever to close a communicator that a live graph uses."""
    for replay in _replays:
        replay.graph = None
