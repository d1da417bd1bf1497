"""This module defines a trace, which lists a rank's transfers and the compute time between them.

A point's folder stores its traces, so that the point can be simulated again without a device.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import astuple

from parallel.layout import Axis, Layout
from results.store.files import read_json, reading, write_json
from results.store.folder import SweepFolder
from results.store.records import Count, Seconds
from workloads.forecast.cases import SURE, Span, Timings


class Start(NamedTuple):
    """A Start is the event that a rank begins a transfer."""

    axis: Axis
    kind: str
    to: tuple[tuple[int, int], ...]  # for each peer: its offset along the axis, and the bytes that it is sent

    @property
    def sent_bytes(self) -> int:
        return sum(size for _, size in self.to)


class Wait(NamedTuple):
    """A Wait is the event that a rank waits for an earlier transfer.

    `back` counts from the latest transfer of that kind, so that it stays right when a step is repeated.
    """

    axis: Axis
    kind: str
    back: int


class Boundary(NamedTuple):
    """A Boundary is the event that a step begins, or that the generation ends."""


Event = Start | Wait | Boundary


@dataclass(frozen=True)
class Trace:
    """A Trace holds what one rank did in a generation that was shortened to a few steps."""

    events: list[Event]
    compute_s: Sequence[float]  # before each event
    stands_for: Sequence[int]  # for each traced step, how many steps of the real generation it stands for
    jitter_s: Sequence[float] = ()  # how each of `compute_s` varies from run to run: a standard deviation
    pace: Span = SURE  # how the total compute time varied over the timed runs
    # On a CPU, the calibration kernel's time during those runs. `compute_s` is scaled to its median.
    yardstick_s: Timings | None = None

    def order(self) -> Iterator[int]:
        """Yield the indices in `events` that make up the real generation, with each step repeated."""
        ends = [index + 1 for index, event in enumerate(self.events) if isinstance(event, Boundary)]
        for (start, stop), count in zip(pairwise([0, *ends]), [1, *self.stands_for], strict=True):
            for _ in range(count):
                yield from range(start, stop)

    @property
    def sent_bytes(self) -> int:
        events = (self.events[index] for index in self.order())
        return sum(event.sent_bytes for event in events if isinstance(event, Start))


def abridge(steps: int) -> list[int]:
    """Return how many real steps each traced step stands for, in a series of similar steps.

    The first and the last step may differ from the rest, so both are traced. The second stands for all
    between.
    """
    return [1, steps - 2, 1] if steps > 3 else [1] * steps


def cut_after(counts: list[int], steps: int) -> tuple[list[int], list[int]]:
    """Divide traced steps into those that stand for the first `steps` real ones, and the others."""
    before: list[int] = []
    after: list[int] = []
    for count in counts:
        early = min(max(steps - sum(before), 0), count)
        before += [early] if early else []
        after += [count - early] if count > early else []
    return before, after


_Event = tuple[Axis, str, tuple[tuple[int, Count], ...] | Count] | None  # a start, a wait, or a boundary


class _Role(msgspec.Struct):
    """A _Role is the stored form of a `Trace`. Its fields must stay in the same order."""

    events: list[_Event]
    compute_s: list[Seconds]
    stands_for: list[Annotated[int, Meta(ge=1, le=10**6)]]
    jitter_s: list[Seconds]
    pace: Span
    yardstick_s: Timings | None = None

    def __post_init__(self) -> None:
        if not len(self.events) == len(self.compute_s) == len(self.jitter_s):
            raise ValueError("a role's events and times differ in number")
        if self.events.count(None) != len(self.stands_for) + 1:
            raise ValueError("a role's steps and their counts differ in number")


class _Stored(msgspec.Struct):
    roles: list[_Role]
    role_of_rank: list[Count]
    on_gpu: bool


@dataclass(frozen=True)
class Traced:
    """A Traced holds the traces of all ranks of a point."""

    layout: Layout
    traces: list[Trace]  # by rank. Ranks that do the same work (a role) share one object
    on_gpu: bool

    @property
    def roles(self) -> list[Trace]:
        return list({id(trace): trace for trace in self.traces}.values())

    @property
    def traffic(self) -> str | None:
        """Return how most bytes are sent: `blocking`, `overlapped`, or through a `pipeline`.

        The CFG and data axes send too little to test a link, so they are not counted.
        """
        sent: Counter[str] = Counter()
        for trace in self.roles:
            for index in trace.order():
                event = trace.events[index]
                if not isinstance(event, Start) or event.axis in (Axis.CFG, Axis.DATA):
                    continue
                waits_next = trace.events[index + 1] == Wait(event.axis, event.kind, 1)
                if event.axis == Axis.PIPEFUSION:
                    sent["pipeline"] += event.sent_bytes
                elif waits_next and not trace.compute_s[index + 1]:
                    sent["blocking"] += event.sent_bytes
                else:
                    sent["overlapped"] += event.sent_bytes
        return sent.most_common(1)[0][0] if sent else None

    def write(self, folder: SweepFolder, point: str) -> None:
        roles = []
        for role in self.roles:
            events = [None if isinstance(event, Boundary) else event for event in role.events]
            roles.append(vars(role) | {"events": events})
        numbers = {id(role): number for number, role in enumerate(self.roles)}
        ranks = [numbers[id(trace)] for trace in self.traces]
        write_json(folder.traces(point), {"roles": roles, "role_of_rank": ranks, "on_gpu": self.on_gpu}, None)

    @classmethod
    def read(cls, folder: SweepFolder, point: str, layout: Layout) -> "Traced | None":
        """Return a point's stored traces, or None if it has none. Raise `FolderError` if they are damaged."""
        if (data := read_json(folder.traces(point))) is None:
            return None
        with reading(folder.traces(point)):
            stored = msgspec.convert(data, _Stored)
            if len(stored.role_of_rank) != layout.world_size or max(stored.role_of_rank) >= len(stored.roles):
                raise ValueError(f"it lacks a role for each of {layout.world_size} ranks")
        roles = [Trace(list(map(_event, role.events)), *astuple(role)[1:]) for role in stored.roles]
        return cls(layout, [roles[number] for number in stored.role_of_rank], stored.on_gpu)


def _event(stored: _Event) -> Event:
    if stored is None:
        return Boundary()
    axis, kind, detail = stored
    return Wait(axis, kind, detail) if isinstance(detail, int) else Start(axis, kind, detail)
