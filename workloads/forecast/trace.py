"""What a rank did in a generation: its transfers in order, and the computing between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from parallel.layout import Axis
from workloads.forecast.cases import SURE, Span, Timings


class Start(NamedTuple):
    axis: Axis
    kind: str
    to: tuple[tuple[int, int], ...]  # how many places further along the axis a peer is, and its bytes


class Wait(NamedTuple):
    """A wait for an earlier transfer.

    Counted from the latest, so that it still holds when a step is repeated.
    """

    axis: Axis
    kind: str
    back: int


class Boundary(NamedTuple):
    """A step begins, or the generation ends."""


Event = Start | Wait | Boundary


@dataclass(frozen=True)
class Trace:
    events: list[Event]
    compute_s: Sequence[float]  # before each event
    stands_for: Sequence[int]  # for each step that ran, how many of the real generation's it is
    jitter_s: Sequence[float] = ()  # how each of `compute_s` varies from run to run: a standard deviation
    pace: Span = SURE  # of all its computing, over the runs that were timed
    yardstick_s: Timings | None = None  # beside them, on a CPU. `compute_s` is at its median's speed

    def order(self) -> Iterator[int]:
        """The real generation, as places in `events`: what comes before the steps, and then each step."""
        ends = [index + 1 for index, event in enumerate(self.events) if isinstance(event, Boundary)]
        for (start, stop), count in zip(pairwise([0, *ends]), [1, *self.stands_for], strict=True):
            for _ in range(count):
                yield from range(start, stop)

    @property
    def sent_bytes(self) -> int:
        events = map(self.events.__getitem__, self.order())
        return sum(size for event in events if isinstance(event, Start) for _, size in event.to)


def abridge(steps: int) -> list[int]:
    """How many steps each traced step stands for.

    Of a run of like steps, the first and the last may differ. The second stands for all between.
    """
    return [1, steps - 2, 1] if steps > 3 else [1] * steps
