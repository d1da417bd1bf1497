"""This module lets ranks find out that they are about to do different things, before a collective hangs.

They talk through the process group's store. That never waits for a GPU, and a rank that fails can post its
error without waiting for the others.
"""

import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from PIL.Image import Image
from torch import Tensor

from results.store.records import one_line
from workloads.spec import BadInput

T = TypeVar("T")

_FAILED = "failed"
_rounds = itertools.count()  # counted per process, so that ranks in different pipelines still meet
_posted: list[str] = []


class Disagreement(BadInput):
    """All ranks raise this error together if they were asked for different things, or if any has failed."""


class Peers:
    """Peers exchanges small messages among all ranks. With a `size` of one, it does nothing."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() if size > 1 else 0
        self.in_call = False
        self.before_exchange: Callable[[], None] | None = None  # makes any exchange that was put off

    def exchange(self, place: str, value: T) -> list[T]:
        """Return every rank's `value`. Raise `Disagreement` if a rank has failed or is at another `place`.

        `place` completes the sentence "rank 1 is ...".
        """
        if self.size == 1:
            return [value]
        if self.before_exchange:
            self.before_exchange()
        return self.collect(self.post(place, value))

    def post(self, place: str, value: object) -> int:
        """Begin an exchange without waiting, and return its turn. `collect` must end it before the next."""
        turn = next(_rounds)
        _posted.append(f"{turn}/{self.rank}")
        _store().set(_posted[-1], pickle.dumps((place, value)))
        return turn

    def is_unanimous(self, turn: int, ranks: Iterable[int]) -> bool:
        """Wait for only these ranks, and return whether they have all posted the same in this turn."""
        first, *others = _messages(turn, ranks)
        return all(other == first for other in others)

    def collect(self, turn: int) -> list[Any]:
        """End the exchange that `post` began."""
        messages = _messages(turn, range(self.size))
        while len(_posted) > 1:  # all have come this far, so nobody still reads the older ones
            _store().delete_key(_posted.pop(0))
        for rank, (where, what) in enumerate(messages):
            if where == _FAILED:
                raise Disagreement(f"rank {rank} failed: {what}")
        for rank, (where, _) in enumerate(messages):
            if where != messages[0][0]:
                raise Disagreement(
                    f"the ranks are out of step: rank 0 is {messages[0][0]}, rank {rank} {where}"
                )
        return [what for _, what in messages]

    def agree(self, place: str, facts: Mapping[str, str]) -> None:
        """Raise `Disagreement`, with the fact's name, if one of the `facts` is not the same on all ranks."""
        first, *others = self.exchange(place, facts)
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    ours, theirs = (one_line(x.get(name, "not given"), 80) for x in (first, other))
                    raise Disagreement(
                        f"the ranks differ in {name} while {place}: {ours} on rank 0, {theirs} on rank {rank}"
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """Post any error that this rank raises in the block, so that the others do not wait for it."""
        outermost = not self.in_call
        self.in_call = True
        try:
            yield
        except Exception as error:
            if outermost and self.size > 1 and not isinstance(error, Disagreement):
                kind = "" if isinstance(error, BadInput) else f"{type(error).__name__}: "
                self.post(_FAILED, one_line(f"{kind}{error}", 400))
            raise
        finally:
            self.in_call = not outermost


def _messages(turn: int, ranks: Iterable[int]) -> list[tuple[str, Any]]:
    return [pickle.loads(x) for x in _store().multi_get([f"{turn}/{rank}" for rank in ranks])]


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.PrefixStore("shardsweep", dist.group.WORLD.get_group_store())


def describe(value: object, contents: bool = True) -> str:
    """Return a text that is equal for equal values.

    Without `contents`, only a tensor's shape and dtype count.
    """
    if isinstance(value, Tensor):
        shape = f"a tensor of {list(value.shape)} in {value.dtype}"
        if not contents:
            return shape
        data = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return f"{shape} ({_digest(data.view(torch.uint8).numpy())})"
    if isinstance(value, np.ndarray | Image):
        array = np.asarray(value)
        return f"an array of {list(array.shape)} ({_digest(array)})"
    if isinstance(value, torch.Generator):
        return f"seed {value.initial_seed()} (state {_digest(value.get_state().numpy())})"
    if isinstance(value, Mapping):
        items = sorted(f"{key}: {describe(x, contents)}" for key, x in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(describe(x, contents) for x in value)}]"
    plain = value is None or isinstance(value, str | int | float | np.generic)
    return repr(value) if plain else f"a {type(value).__name__}"


def _digest(array: Any) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:8]
