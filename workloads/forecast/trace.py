"""What a rank did in a generation: its transfers in order, and the computing between them."""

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


_Event = tuple[Axis, str, tuple[tuple[int, Count], ...] | Count] | None  # a start, a wait, or a boundary


class _Role(msgspec.Struct):
    """The fields of a `Trace`, in its order."""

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
    layout: Layout
    traces: list[Trace]  # one for each rank. Those of one role are one object
    on_gpu: bool

    @property
    def roles(self) -> list[Trace]:
        return list({id(trace): trace for trace in self.traces}.values())

    @property
    def traffic(self) -> str | None:
        """How most of its bytes travel: `blocking`, `overlapped`, or through a `pipeline`.

        The CFG and data splits send too little to try a link, so they count for none.
        """
        sent: Counter[str] = Counter()
        for trace in self.roles:
            for index in trace.order():
                if isinstance(event := trace.events[index], Start) and event.axis not in (
                    Axis.CFG,
                    Axis.DATA,
                ):
                    at_once = trace.events[index + 1] == Wait(event.axis, event.kind, 1)
                    how = "blocking" if at_once and not trace.compute_s[index + 1] else "overlapped"
                    sent["pipeline" if event.axis == Axis.PIPEFUSION else how] += sum(n for _, n in event.to)
        return sent.most_common(1)[0][0] if sent else None

    def write(self, folder: SweepFolder, point: str) -> None:
        roles = [vars(role) | {"events": [event or None for event in role.events]} for role in self.roles]
        numbers = {id(role): number for number, role in enumerate(self.roles)}
        ranks = [numbers[id(trace)] for trace in self.traces]
        write_json(folder.traces(point), {"roles": roles, "role_of_rank": ranks, "on_gpu": self.on_gpu}, None)

    @classmethod
    def read(cls, folder: SweepFolder, point: str, layout: Layout) -> "Traced | None":
        """None for a point that an earlier release forecast. Raises `FolderError` if the file is damaged."""
        if (data := read_json(folder.traces(point))) is None:
            return None
        with reading(folder.traces(point)):
            stored = msgspec.convert(data, _Stored)
            if len(stored.role_of_rank) != layout.world_size or max(stored.role_of_rank) >= len(stored.roles):
                raise ValueError(f"it lacks a role for each of {layout.world_size} ranks")
        roles = [Trace(list(map(_event, one.events)), *astuple(one)[1:]) for one in stored.roles]
        return cls(layout, [roles[number] for number in stored.role_of_rank], stored.on_gpu)


def _event(stored: _Event) -> Event:
    if stored is None:
        return Boundary()
    axis, kind, detail = stored
    return Wait(axis, kind, detail) if isinstance(detail, int) else Start(axis, kind, detail)
