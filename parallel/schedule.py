"""This module decides the order in which each PipeFusion stage receives, computes and sends.

Stages form a loop: activations go down the stages, and the last returns each updated patch to the first. The
order cannot deadlock even if every transfer blocks until its peer arrives. That is the worst that NCCL does:
it runs a pair's transfers in order, and a kernel load or an autotune waits for all of them.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """A Pass is one trip through the blocks, by one patch or (when `patch` is None) by the whole latent."""

    step: int
    patch: int | None


class Action(NamedTuple):
    verb: Literal["receive", "compute", "send"]
    work: Pass


def passes(steps: int, exact_steps: int, patches: int) -> list[Pass]:
    """List a generation's passes. An exact step takes the whole latent, and others go patch by patch."""
    return [
        Pass(step, patch)
        for step in range(steps)
        for patch in (range(patches) if step >= exact_steps and patches > 1 else [None])
    ]


def program(stage: int, stages: int, work: list[Pass]) -> list[Action]:
    """List what `stage` does, in order. A receive only starts a transfer; the pass that needs it waits."""
    if stages == 1:
        return [Action("compute", current) for current in work]
    # Receiving one pass ahead hides the transfer, but needs more patches under way than there are stages.
    ahead = any(current.patch is not None and current.patch >= stages for current in work)
    if stage == 0:
        return list(_first_stage(work, lag=stages if ahead else stages - 1))
    return list(_later_stage(work, ahead, returns=stage == stages - 1))


def _first_stage(work: list[Pass], lag: int) -> Iterator[Action]:
    position = {current: index for index, current in enumerate(work)}
    returned = [current for current in work if current.step < work[-1].step]
    asked = 0

    def receive_through(index: int) -> Iterator[Action]:
        nonlocal asked
        yield from (Action("receive", current) for current in returned[asked : max(index + 1, 0)])
        asked = max(asked, index + 1)

    for index, current in enumerate(work):
        whole_before = position.get(Pass(current.step - 1, None), -1)
        before = position.get(Pass(current.step - 1, current.patch), whole_before)
        yield from receive_through(before)
        yield Action("compute", current)
        # Take a result off the loop before putting more on, or every stage could be stuck sending.
        yield from receive_through(index - lag)
        yield Action("send", current)


def _later_stage(work: list[Pass], ahead: bool, returns: bool) -> Iterator[Action]:
    asked = 0
    for index, current in enumerate(work):
        through = index + 2 if ahead and current.patch is not None else index + 1
        yield from (Action("receive", later) for later in work[asked:through])
        asked = through
        yield Action("compute", current)
        if not (returns and current.step == work[-1].step):
            yield Action("send", current)
