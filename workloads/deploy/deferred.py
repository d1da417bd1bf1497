"""This module has a tensor that stands for one which has not arrived yet, and that fetches it when read."""

from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from parallel.torch_internals import tensor_without_data, tree_map_only
from workloads.spec import BadInput

_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class Promise:
    """A Promise is a tensor that is yet to arrive, with the slices and copies that were asked of it.

    `fetch` must call `fulfil`. It is called if a value is needed before anything else has done that.
    """

    def __init__(self, fetch: Callable[[], None], dtype: torch.dtype, device: torch.device) -> None:
        self._fetch, self.dtype, self.device = fetch, dtype, device
        self._derivations: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self._values: list[Tensor] = []  # the tensor, and then the result of each derivation

    @property
    def is_fulfilled(self) -> bool:
        return bool(self._values)

    def fulfil(self, tensor: Tensor) -> None:
        """Take the tensor, and make its slices and copies before anything can write to it."""
        values = [tensor]
        for source, derive in self._derivations:
            values.append(derive(values[source]))
        self._values = values

    def derived(self, source: int, derive: Callable[[Tensor], Tensor]) -> "Deferred":
        self._derivations.append((source, derive))
        return Deferred(self, len(self._derivations))

    def value(self, index: int) -> Tensor:
        if not self.is_fulfilled:
            self._fetch()
        if not self.is_fulfilled:
            raise BadInput("this prediction cannot be read, because the call that asked for it has failed")
        return self._values[index]


class Deferred(Tensor):
    """A Deferred is one value of a `Promise`. Any use but a slice or a copy runs on the real tensor."""

    _promise: Promise
    _index: int

    def __new__(cls, promise: Promise, index: int = 0) -> "Deferred":
        self = tensor_without_data(cls, promise.dtype, promise.device)
        self._promise, self._index = promise, index
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = args[0] if args else None
        if isinstance(source, Deferred) and not source._promise.is_fulfilled and not kwargs:
            if func == _REQUIRES_GRAD:  # torch's profiling tools ask this of every module's output
                return False
            if _can_wait(func, args):
                others = args[1:]
                return source._promise.derived(source._index, lambda x: func(x, *others))
        return _on_real_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serve the few functions that bypass `__torch_function__`, such as `torch.tensor`."""
        return _on_real_tensors(func, args, kwargs)


def _on_real_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda x: x._promise.value(x._index), (args, kwargs or {}))
    return func(*args, **kwargs)


def _can_wait(func: Any, args: Any) -> bool:
    """Return whether this is a copy or a slice of `args[0]`, with no argument that could change meanwhile."""
    if func is Tensor.__getitem__:
        return _is_constant(args[1])
    return func in (Tensor.detach, Tensor.clone)


def _is_constant(index: Any) -> bool:
    if isinstance(index, slice):
        index = index.start, index.stop, index.step
    if isinstance(index, tuple):
        return all(map(_is_constant, index))
    return isinstance(index, int | NoneType | EllipsisType)
