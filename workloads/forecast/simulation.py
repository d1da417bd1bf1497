"""Plays every rank's trace against the others', with a price on each transfer.

Overlap, the pipeline's bubble and waiting for a slower peer are in no formula: they follow from who waits
for what. The ranks of a stage take the same turns, so one array holds all their clocks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from workloads.forecast.links import Cost
from workloads.forecast.trace import Start, Trace, Wait

# Of a transfer's kind, its group, the rank, and the bytes for each peer.
Price = Callable[[str, Sequence[int], int, Mapping[int, int]], Cost]

_RUNS = 15
_PIPELINE = "pipefusion"


@dataclass(frozen=True)
class Outcome:
    latency_s: float
    busiest_s: float  # what the rank with the most to compute spends on it


def simulate(traces: Sequence[Trace], shape: Mapping[str, int], price: Price) -> Outcome:
    """`traces` has one for each rank. The result is the median of several runs, as a measured one is."""
    ranks = np.arange(len(traces)).reshape(tuple(shape.values()))
    by_stage = (
        np.split(ranks, shape[_PIPELINE], list(shape).index(_PIPELINE)) if _PIPELINE in shape else [ranks]
    )
    lanes, random = [_Lane() for _ in by_stage], np.random.default_rng(0)
    stages = [
        _Stage(own, traces, shape, price, lanes[index - 1], lanes[index])
        for index, own in enumerate(by_stage)
    ]

    running, posted = [stage.play(random) for stage in stages], -1
    while running := [stage for stage in running if next(stage, None) is not None]:
        before, posted = posted, sum(len(lane.sends) + len(lane.receives) for lane in lanes)
        if posted == before:
            raise RuntimeError("the stages wait for one another, and would never finish")

    def slowest(clocks: list[np.ndarray]) -> float:
        return float(np.median(np.array(clocks).reshape(len(stages), _RUNS, -1).max(axis=(0, 2))))

    return Outcome(slowest([stage.now for stage in stages]), slowest([stage.busy for stage in stages]))


class _Lane:
    """From one stage to the next. A transfer starts when both sides have asked and the last has ended."""

    def __init__(self) -> None:
        self.sends: list[tuple[np.ndarray, np.ndarray]] = []  # when, and how long it takes
        self.receives: list[np.ndarray] = []
        self.ends: list[np.ndarray] = []

    def settle(self) -> None:
        for index in range(len(self.ends), min(len(self.sends), len(self.receives))):
            sent, seconds = self.sends[index]
            self.ends.append(np.max([sent, self.receives[index], *self.ends[-1:]], axis=0) + seconds)


class _Stage:
    """Its arrays are [run, *the mesh's shape], with one place along the pipeline."""

    def __init__(
        self,
        ranks: np.ndarray,
        traces: Sequence[Trace],
        shape: Mapping[str, int],
        price: Price,
        inbound: _Lane,
        outbound: _Lane,
    ) -> None:
        self.ranks, self.shape, self.price, self.inbound, self.outbound = (
            ranks,
            shape,
            price,
            inbound,
            outbound,
        )
        self.traces = [traces[rank] for rank in ranks.flat]
        self.now = self.busy = np.zeros((_RUNS, *ranks.shape))
        self.free: dict[str, np.ndarray] = {}  # when an axis has done all that it was given
        self.ends: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        self._prices: dict[tuple[Start, ...], np.ndarray] = {}

    def play(self, random: np.random.Generator) -> Iterator[bool]:
        """Yields whenever it needs another stage to go on first."""
        lead = self.traces[0]
        for part in lead.parts():
            # Ranks are never equally fast, and a collective waits for the slowest: each draws its own repeat.
            drawn = [
                t.compute_s[random.integers(len(t.compute_s), size=_RUNS), part.start : part.stop]
                for t in self.traces
            ]
            computing = np.stack(drawn, axis=1).reshape(*self.now.shape, len(part))
            self.busy = self.busy + computing.sum(-1)
            for offset, index in enumerate(part):
                self.now = self.now + computing[..., offset]
                if isinstance(event := lead.events[index], Start):
                    self._start(event, index)
                elif isinstance(event, Wait):
                    yield from self._wait(event)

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
            along = list(self.shape).index(event.axis) - len(self.shape)
            begins = np.maximum(self.now, self.free.get(event.axis, 0)).max(along, keepdims=True)
            self.free[event.axis] = begins + seconds.max(along, keepdims=True)
            self.ends[event.axis, event.kind].append(self.free[event.axis])
            drag_s = np.minimum(drag_s, seconds)  # one that is waited for at once costs its time and no more
        self.now = self.now + drag_s

    def _wait(self, event: Wait) -> Iterator[bool]:
        if event.kind == "send":
            ends, started = self.outbound.ends, len(self.outbound.sends)
        elif event.kind == "receive":
            ends, started = self.inbound.ends, len(self.inbound.receives)
        else:
            ends = self.ends[event.axis, event.kind]
            started = len(ends)
        while len(ends) <= started - event.back:
            yield True
        self.now = np.maximum(self.now, ends[started - event.back])

    def _costs(self, index: int) -> np.ndarray:
        """The two parts of a `Cost`, each for every rank."""
        starts = tuple(cast(Start, trace.events[index]) for trace in self.traces)
        if starts not in self._prices:
            costs = [self._price(int(rank), one) for rank, one in zip(self.ranks.flat, starts, strict=True)]
            self._prices[starts] = np.transpose(costs).reshape(2, *self.ranks.shape)
        return self._prices[starts]

    def _price(self, rank: int, start: Start) -> Cost:
        size, axes = self.shape[start.axis], list(self.shape)
        stride = int(np.prod([self.shape[axis] for axis in axes[axes.index(start.axis) + 1 :]]))
        own = rank // stride % size
        group = [rank + (member - own) * stride for member in range(size)]
        return self.price(start.kind, group, rank, {group[(own + ahead) % size]: n for ahead, n in start.to})
