"""This module simulates the traces of all ranks together, with a cost on each transfer.

No formula gives the overlap, the pipeline's bubble or the wait for a slower peer. They follow from which rank
waits for which transfer. The ranks of a pipeline stage have the same events, so one array holds all their
clocks.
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

# Returns a transfer's cost, given its kind, its group, the sending rank and the bytes for each peer.
Price = Callable[[str, Sequence[int], int, Mapping[int, int]], Cost]


@dataclass(frozen=True)
class Outcome:
    latency_s: float
    busiest_s: float  # the compute time of the rank that computes most


@dataclass(frozen=True)
class Conditions:
    """Conditions say how the ranks' compute times differ from their traces."""

    pace: float | Sequence[float] = 1.0  # a factor for all, or for each rank
    uneven: bool = False  # whether each interval varies from rank to rank, as it did from run to run
    listening: float = 1.0  # a further factor, while a receive is posted and not yet waited for


def simulate(
    traces: Sequence[Trace], shape: Mapping[Axis, int], price: Price, conditions: Conditions | None = None
) -> Outcome:
    """Simulate one generation. `traces` has a trace for each rank of a mesh of this `shape`."""
    shape = shape if Axis.PIPEFUSION in shape else {Axis.PIPEFUSION: 1, **shape}
    ranks = np.arange(len(traces)).reshape(*shape.values())
    channels = [_Channel() for _ in range(shape[Axis.PIPEFUSION])]
    stages = []
    for index, members in enumerate(np.split(ranks, len(channels), list(shape).index(Axis.PIPEFUSION))):
        stage_traces = [traces[int(rank)] for rank in members.flat]
        stages.append(_Stage(members, stage_traces, shape, price, channels[index - 1], channels[index]))

    conditions = conditions or Conditions()
    paces = np.broadcast_to(conditions.pace, len(traces))
    running = [stage.play(conditions, paces[stage.ranks]) for stage in stages]
    posted_before = -1
    while running:
        running = [stage for stage in running if next(stage, False)]
        posted = sum(len(channel.sends) + len(channel.receives) for channel in channels)
        if running and posted == posted_before:
            raise RuntimeError("the stages wait for one another, and would never finish")
        posted_before = posted
    latency_s = max(stage.now.max() for stage in stages)
    busiest_s = max(stage.busy.max() for stage in stages)
    return Outcome(float(latency_s), float(busiest_s))


@dataclass
class _Channel:
    """A _Channel carries the transfers from one pipeline stage to the next.

    A transfer starts when both sides have posted it and the previous transfer has ended.
    """

    sends: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # when, and how long it takes
    receives: list[np.ndarray] = field(default_factory=list)
    ends: list[np.ndarray] = field(default_factory=list)

    def settle(self) -> None:
        """Work out the end time of each transfer that both sides have posted."""
        for index in range(len(self.ends), min(len(self.sends), len(self.receives))):
            sent, seconds = self.sends[index]
            self.ends.append(np.max([sent, self.receives[index], *self.ends[-1:]], axis=0) + seconds)


@dataclass
class _Stage:
    """A _Stage holds the clocks of the ranks of one pipeline stage.

    Its arrays have the mesh's shape, with a length of 1 along the pipeline's axis.
    """

    ranks: np.ndarray
    traces: list[Trace]
    shape: Mapping[Axis, int]
    price: Price
    inbound: _Channel
    outbound: _Channel

    def __post_init__(self) -> None:
        self.now = self.busy = np.zeros(self.ranks.shape)
        self._free: dict[str, np.ndarray] = {}  # by axis, when its last transfer ends
        self._ends: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        self._prices: dict[tuple[Start, ...], np.ndarray] = {}
        self._received = 0  # how many receives have been waited for

    def play(self, conditions: Conditions, pace: np.ndarray) -> Iterator[bool]:
        """Simulate this stage's events, and yield whenever another stage must advance first."""
        lead = self.traces[0]
        order = list(lead.order())
        computing = self._by_event([trace.compute_s for trace in self.traces])[order]
        if conditions.uneven and lead.jitter_s:
            noise = np.random.default_rng(0).standard_normal(computing.shape)
            # The mean stays as it was traced, so all that this adds is the wait for the slowest.
            noise -= noise.mean(tuple(range(1, noise.ndim)), keepdims=True)
            computing += noise * self._by_event([trace.jitter_s for trace in self.traces])[order]
        for index, seconds in zip(order, np.maximum(computing, 0) * pace, strict=True):
            if self._received < len(self.inbound.receives):
                seconds = seconds * conditions.listening
            self.now = self.now + seconds
            self.busy = self.busy + seconds
            event = lead.events[index]
            if isinstance(event, Start):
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
            drag_s = np.minimum(drag_s, seconds)  # a blocking transfer costs no more than its duration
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
        """Return two arrays, which hold each rank's duration and drag for the event at `index`."""
        starts = tuple(cast(Start, trace.events[index]) for trace in self.traces)
        if starts not in self._prices:
            by_rank = zip(self.ranks.flat, starts, strict=True)
            costs = [self._cost(int(rank), start) for rank, start in by_rank]
            self._prices[starts] = np.transpose(costs).reshape(2, *self.ranks.shape)
        return self._prices[starts]

    def _cost(self, rank: int, start: Start) -> Cost:
        group = group_of(rank, start.axis, self.shape)
        position = group.index(rank)
        to = {group[(position + ahead) % len(group)]: size for ahead, size in start.to}
        return self.price(start.kind, group, rank, to)


def group_of(rank: int, axis: Axis, shape: Mapping[Axis, int]) -> list[int]:
    """Return the ranks with which `rank` communicates along an axis, including itself."""
    sizes, dims = list(shape.values()), _dims(axis, shape)
    size = math.prod(sizes[dim] for dim in dims)
    stride = math.prod(sizes[dims[-1] + 1 :])
    position = rank // stride % size
    return [rank + (member - position) * stride for member in range(size)]


def _dims(axis: Axis, shape: Mapping[Axis, int]) -> tuple[int, ...]:
    """Return the dimensions of the mesh that an axis's group spans. They are always adjacent."""
    return tuple(map(list(shape).index, spanned_by(axis, shape)))
