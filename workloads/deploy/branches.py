"""This module is the CFG split of a pipeline that makes one forward pass for each guidance branch.

Each pass is computed when the pipeline asks for it, by one half of the ranks, so no argument is kept or
guessed. Only the handover of the first pass's prediction is put off: `forward` returns a `Deferred`, and the
second half, which had nothing to compute, reaches the second pass at once.

Whatever the pipeline does, all ranks exchange the same messages in the same order: check a pass, hand it
over, check the next pass, hand that over. The second half merely computes before the middle two.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from parallel.comm import Group
from workloads.deploy.deferred import Deferred, Promise
from workloads.deploy.peers import Peers


class Branches:
    """Branches gives forward passes to the two halves of the ranks. `halves` is the group of the CFG axis."""

    def __init__(self, halves: Group, peers: Peers) -> None:
        self._halves, self._peers = halves, peers
        self._second_half = range(peers.size // 2, peers.size)  # of the deployed axes, CFG varies slowest
        self._in_call = False
        self._forget()

    def _forget(self) -> None:
        self._unsent: tuple[Promise, Tensor | None] | None = None  # the first half's last prediction
        self._early_turn: int | None = None  # its handover's message, if that has been posted
        self._late_check: Callable[[], None] | None = None  # of the pass that this half began early
        self._overlaps = False  # whether the second half reached this pass before it needed the last
        self._gained = False
        self._peers.before_exchange = None

    @contextmanager
    def generation(self) -> Iterator[None]:
        """Wrap a call of the pipeline. It must end with an exchange, which hands over what is left."""
        self._in_call = True
        try:
            yield
            if self._halves.size > 1 and not self._gained:
                _warn("the pipeline made one pass in each step, or used each result before the next pass")
        finally:
            self._in_call = False
            self._forget()

    @contextmanager
    def checked(self, place: str, facts: Mapping[str, str]) -> Iterator[None]:
        """Wrap a forward pass, on whose `facts` all ranks must agree.

        While the first half computes, the ranks of the second half can only ask each other.
        """
        peers = self._peers
        if self._unsent and self._halves.rank == 1:
            self._early_turn = peers.post(_handing_over(0), (None, (place, facts)))
            self._overlaps = peers.is_unanimous(self._early_turn, self._second_half)
            if self._overlaps:
                self._late_check = partial(peers.agree, place, facts)
        if not self._late_check:
            peers.agree(place, facts)
        try:
            yield
        except Exception:
            if self._late_check:  # the first half has been told to send, and is waiting
                self._catch_up()
            raise

    def by_both_halves(self, compute: Callable[[], Tensor]) -> Tensor:
        """Make a pass in which each half computes its part of the batch."""
        self._catch_up()
        self._overlaps, self._gained = False, True
        return compute()

    def by_one_half(
        self, compute: Callable[[], Tensor], owner: int | None, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Make a pass on one half, and return its prediction on all ranks.

        `owner` is the half that must compute it. By default the second half does if the first is busy.
        """
        if owner is None:
            owner = int(self._overlaps)
        if owner == 0:
            self._catch_up()
        elif self._overlaps:
            self._gained = True
        prediction = compute().contiguous() if owner == self._halves.rank else None
        if owner == 0 and self._in_call:
            promise = Promise(self._catch_up, dtype, device)
            self._unsent = promise, prediction
            self._peers.before_exchange = self._catch_up
            return Deferred(promise)
        if not self._in_call:
            _warn("the transformer was called outside the pipeline that was given to parallelize")
        self._catch_up()
        return self._hand_over(owner, prediction, device)

    def _catch_up(self) -> None:
        """Make the exchanges that have been put off."""
        unsent, turn, check = self._unsent, self._early_turn, self._late_check
        self._unsent = self._early_turn = self._late_check = self._peers.before_exchange = None
        if unsent:
            promise, prediction = unsent
            with torch.inference_mode(False), torch.no_grad():  # as in the pass itself
                prediction = self._hand_over(0, prediction, promise.device, turn)
                if check:
                    check()
                promise.fulfil(prediction)

    def _hand_over(
        self, owner: int, prediction: Tensor | None, device: torch.device, turn: int | None = None
    ) -> Tensor:
        """Send the owner's prediction to the other half, once every rank has said that it has not failed.

        A rank's message holds the shape and dtype of what it has computed, and the pass that it has reached.
        """
        if turn is None:
            kind = None if prediction is None else (prediction.shape, prediction.dtype)
            turn = self._peers.post(_handing_over(owner), (kind, None))
        kinds, passes = zip(*self._peers.collect(turn), strict=True)
        reached = [passes[rank] for rank in self._second_half]
        self._overlaps = all(one is not None and one == reached[0] for one in reached)

        (rows, *others), dtype = next(filter(None, kinds))
        sent, received = [0, 0], [0, 0]
        if prediction is None:
            received[owner] = rows
            nothing = torch.empty(0, *others, dtype=dtype, device=device)
            return self._halves.all_to_all(nothing, sent, received).wait()
        sent[1 - owner] = rows
        self._halves.all_to_all(prediction, sent, received).wait()
        return prediction


def _handing_over(owner: int) -> str:
    return f"sharing the {('first', 'second')[owner]} half's prediction"


def _warn(cause: str) -> None:
    warnings.warn(f"cfg=2 saved no time, because the batch cannot be halved and {cause}", stacklevel=1)
