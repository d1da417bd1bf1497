"""Plays every rank's trace against the others', with a price on each transfer.

Overlap, the pipeline's bubble and waiting for a peer with more work are in no formula: they follow from who
waits for what. The ranks of a stage take the same turns, so one array holds all their clocks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from parallel.layout import Axis
from parallel.mesh import spanned_by
from workloads.forecast.links import Cost
from workloads.forecast.trace import Start, Trace, Wait

# Of a transfer's kind, its group, the rank, and the bytes for each peer.
Price = Callable[[str, Sequence[int], int, Mapping[int, int]], Cost]


@dataclass(frozen=True)
class Outcome:
    latency_s: float
    busiest_s: float  # what the rank with the most to compute spends on it


@dataclass(frozen=True)
class Conditions:
    """What the ranks' computing takes, against their traces."""

    pace: float | Sequence[float] = 1.0  # a factor for all, or for each rank
    uneven: bool = False  # whether each stretch varies from rank to rank, as it did from run to run
    listening: float = 1.0  # a further factor, while a receive is posted and not yet waited for


def simulate(
    traces: Sequence[Trace], shape: Mapping[Axis, int], price: Price, conditions: Conditions | None = None
) -> Outcome:
    """Play the ranks' traces against one another.

    `traces` has one for each rank of a mesh of this `shape`.
    """
    shape = shape if Axis.PIPEFUSION in shape else {Axis.PIPEFUSION: 1, **shape}
    ranks = np.arange(len(traces)).reshape(*shape.values())
    lanes = [_Lane() for _ in range(shape[Axis.PIPEFUSION])]
    stages = [
        _Stage(own, [traces[int(rank)] for rank in own.flat], shape, price, lanes[index - 1], lanes[index])
        for index, own in enumerate(np.split(ranks, len(lanes), list(shape).index(Axis.PIPEFUSION)))
    ]

    conditions = conditions or Conditions()
    paces = np.broadcast_to(conditions.pace, len(traces))
    running, posted = [stage.play(conditions, paces[stage.ranks]) for stage in stages], -1
    while running := [stage for stage in running if next(stage, False)]:
        before, posted = posted, sum(len(lane.sends) + len(lane.receives) for lane in lanes)
        if posted == before:
            raise RuntimeError("the stages wait for one another, and would never finish")
    return Outcome(float(max(s.now.max() for s in stages)), float(max(s.busy.max() for s in stages)))


@dataclass
class _Lane:
    """From one stage to the next. A transfer starts when both sides have asked and the last has ended."""

    sends: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # when, and how long it takes
    receives: list[np.ndarray] = field(default_factory=list)
    ends: list[np.ndarray] = field(default_factory=list)

    def settle(self) -> None:
        for index in range(len(self.ends), min(len(self.sends), len(self.receives))):
            sent, seconds = self.sends[index]
            self.ends.append(np.max([sent, self.receives[index], *self.ends[-1:]], axis=0) + seconds)


@dataclass
class _Stage:
    """The ranks of one pipeline stage.

    Its arrays have the mesh's shape, with one place along the pipeline.
    """

    ranks: np.ndarray
    traces: list[Trace]
    shape: Mapping[Axis, int]
    price: Price
    inbound: _Lane
    outbound: _Lane

    def __post_init__(self) -> None:
        self.now = self.busy = np.zeros(self.ranks.shape)
        self._free: dict[str, np.ndarray] = {}  # when an axis has done all that it was given
        self._ends: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        self._prices: dict[tuple[Start, ...], np.ndarray] = {}
        self._received = 0  # how many receives have been waited for

    def play(self, conditions: Conditions, pace: np.ndarray) -> Iterator[bool]:
        """Play this stage's trace. Yields whenever it needs another stage to go on first."""
        lead = self.traces[0]
        order = list(lead.order())
        computing = self._by_event([trace.compute_s for trace in self.traces])[order]
        if conditions.uneven and lead.jitter_s:
            luck = np.random.default_rng(0).standard_normal(computing.shape)
            # The mean stays as it was traced, so all that this adds is the wait for the slowest.
            luck -= luck.mean(tuple(range(1, luck.ndim)), keepdims=True)
            computing += luck * self._by_event([trace.jitter_s for trace in self.traces])[order]
        for index, seconds in zip(order, np.maximum(computing, 0) * pace, strict=True):
            if self._received < len(self.inbound.receives):
                seconds = seconds * conditions.listening
            self.now, self.busy = self.now + seconds, self.busy + seconds
            if isinstance(event := lead.events[index], Start):
                self._start(event, index)
            elif isinstance(event, Wait):
                yield from self._wait(event)

    def _by_event(self, by_rank: list[Sequence[float]]) -> np.ndarray:
        return np.array(by_rank, float).T.reshape(-1, *self.ranks.shape)

    def _start(self, event: Start, index: int) -> None:
        if event.kind == "receive":
            self.inbound.receives.append(self.now)
            self.inbound.settle()
            return
        seconds, drag_s = self._costs(index)
        if event.kind == "send":
            self.outbound.sends.append((self.now, seconds))
            self.outbound.settle()
        else:
            along = _dims(event.axis, self.shape)
            begins = np.maximum(self.now, self._free.get(event.axis, 0)).max(along, keepdims=True)
            self._free[event.axis] = begins + seconds.max(along, keepdims=True)
            self._ends[event.axis, event.kind].append(self._free[event.axis])
            drag_s = np.minimum(drag_s, seconds)  # one that is waited for at once costs its time and no more
        self.now = self.now + drag_s

    def _wait(self, event: Wait) -> Iterator[bool]:
        if event.kind == "send":
            ends, started = self.outbound.ends, len(self.outbound.sends)
        elif event.kind == "receive":
            ends, started = self.inbound.ends, len(self.inbound.receives)
            self._received += 1
        else:
            ends = self._ends[event.axis, event.kind]
            started = len(ends)
        while len(ends) <= started - event.back:
            yield True
        self.now = np.maximum(self.now, ends[started - event.back])

    def _costs(self, index: int) -> np.ndarray:
        """The two parts of a `Cost`, each for every rank."""
        starts = tuple(cast(Start, trace.events[index]) for trace in self.traces)
        if starts not in self._prices:
            costs = [self._cost(int(rank), one) for rank, one in zip(self.ranks.flat, starts, strict=True)]
            self._prices[starts] = np.transpose(costs).reshape(2, *self.ranks.shape)
        return self._prices[starts]

    def _cost(self, rank: int, start: Start) -> Cost:
        group = group_of(rank, start.axis, self.shape)
        own = group.index(rank)
        to = {group[(own + ahead) % len(group)]: size for ahead, size in start.to}
        return self.price(start.kind, group, rank, to)


def group_of(rank: int, axis: Axis, shape: Mapping[Axis, int]) -> list[int]:
    """The ranks with which this one exchanges along an axis, itself included."""
    sizes, dims = list(shape.values()), _dims(axis, shape)
    size, stride = math.prod(sizes[dim] for dim in dims), math.prod(sizes[dims[-1] + 1 :])
    own = rank // stride % size
    return [rank + (member - own) * stride for member in range(size)]


def _dims(axis: Axis, shape: Mapping[Axis, int]) -> tuple[int, ...]:
    """The dimensions of the mesh that a group spans. They are neighbours."""
    return tuple(map(list(shape).index, spanned_by(axis, shape)))
