"""What a pipeline's loop would redo at every step, such as the prompt's projections."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from parallel.torch_internals import tree_leaves, version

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
