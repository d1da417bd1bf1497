"""What a rank did in a generation: its transfers in order, and the computing between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Start(NamedTuple):
    axis: str
    kind: str
    to: tuple[tuple[int, int], ...]  # how many places further along the axis a peer is, and its bytes


class Wait(NamedTuple):
    """Counted from the latest, so that it still holds when a step is repeated."""

    axis: str
    kind: str
    back: int


class Boundary(NamedTuple):
    """A step begins, or the generation ends."""


Event = Start | Wait | Boundary


@dataclass(frozen=True)
class Trace:
    events: list[Event]
    compute_s: np.ndarray  # [repeat, event]: the computing before each
    stands_for: Sequence[int]  # for each step that ran, how many of the real generation's it is

    def parts(self) -> list[range]:
        """The real generation, as stretches of `events`: what comes before the steps, and then each step."""
        ends = [index + 1 for index, event in enumerate(self.events) if isinstance(event, Boundary)]
        counts = zip(pairwise([0, *ends]), [1, *self.stands_for], strict=True)
        return [range(start, stop) for (start, stop), count in counts for _ in range(count)]

    @property
    def sent_bytes(self) -> int:
        events = (self.events[index] for part in self.parts() for index in part)
        return sum(size for event in events if isinstance(event, Start) for _, size in event.to)


def abridge(steps: int) -> list[int]:
    """Of a run of like steps, the first and the last may differ. The second stands for all between."""
    return [1, steps - 2, 1] if steps > 3 else [1] * steps
