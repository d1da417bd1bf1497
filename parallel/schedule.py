"""The order in which each PipeFusion stage receives, computes and sends.

Stages form a loop: activations go down the stages, and the last returns each updated patch to the first.
The order cannot deadlock even if every transfer blocks until its peer arrives. That is the worst that
NCCL does: it runs a pair's transfers in order, and a kernel load or an autotune waits for all of them.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """One trip through the blocks: of one patch, or of the whole latent (`patch` is None)."""

    step: int
    patch: int | None


class Action(NamedTuple):
    verb: Literal["receive", "compute", "send"]
    work: Pass


def passes(steps: int, exact_steps: int, patches: int) -> list[Pass]:
    """Exact steps take the latent whole. The rest go patch by patch, with no drain between steps."""
    return [
        Pass(step, patch)
        for step in range(steps)
        for patch in (range(patches) if step >= exact_steps and patches > 1 else [None])
    ]


def program(stage: int, stages: int, work: list[Pass]) -> list[Action]:
    """What `stage` does, in order. A receive only starts the transfer; the pass that needs it waits."""
    if stages == 1:
        return [Action("compute", one) for one in work]
    # Receiving one pass ahead hides the transfer, but needs more patches under way than there are stages.
    ahead = any(one.patch is not None and one.patch >= stages for one in work)
    if stage == 0:
        return list(_first_stage(work, lag=stages if ahead else stages - 1))
    return list(_later_stage(work, ahead, returns=stage == stages - 1))


def _first_stage(work: list[Pass], lag: int) -> Iterator[Action]:
    position = {one: index for index, one in enumerate(work)}
    returned = [one for one in work if one.step < work[-1].step]
    asked = 0

    def receive_through(index: int) -> Iterator[Action]:
        nonlocal asked
        yield from (Action("receive", one) for one in returned[asked : max(index + 1, 0)])
        asked = max(asked, index + 1)

    for index, one in enumerate(work):
        before = position.get(Pass(one.step - 1, one.patch), position.get(Pass(one.step - 1, None), -1))
        yield from receive_through(before)
        yield Action("compute", one)
        # Take a result off the loop before putting more on, or every stage could be stuck sending.
        yield from receive_through(index - lag)
        yield Action("send", one)


def _later_stage(work: list[Pass], ahead: bool, returns: bool) -> Iterator[Action]:
    asked = 0
    for index, one in enumerate(work):
        through = index + 2 if ahead and one.patch is not None else index + 1
        yield from (Action("receive", later) for later in work[asked:through])
        asked = through
        yield Action("compute", one)
        if not (returns and one.step == work[-1].step):
            yield Action("send", one)
