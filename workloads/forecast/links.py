"""What a transfer costs, within a node and between nodes. No torch."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec
import numpy as np
from msgspec import Meta

from parallel.layout import ranks_per_node
from results.store.files import read_json, reading
from results.store.folder import SweepFolder
from results.store.records import Seconds
from results.store.secrets import Secrets
from workloads.config import PointConfig
from workloads.forecast import published
from workloads.forecast.cases import OVERLAP, PLANNED, PUBLISHED, SURE, Case, Span, Timings
from workloads.forecast.spec import ForecastSchema


class Cost(NamedTuple):
    seconds: float = 0.0  # from when every rank has started it, until it ends
    drag_s: float = 0.0  # what it takes from the computing beside it


def hops(kind: str, ranks: int) -> int:
    """How many messages follow one another. All-gather and all-reduce go round a ring."""
    return {"all_gather": ranks - 1, "all_reduce": 2 * (ranks - 1)}.get(kind, 1)


@dataclass(frozen=True)
class Profile:
    """A kind of hardware. docs/forecast.md gives the source of the figures."""

    name: str
    bytes_per_s: Annotated[float, Meta(gt=0)]  # out of one GPU
    hop_s: Seconds
    joins_nodes: bool = False
    one_port_a_node: bool = False
    start_s: Seconds = 10e-6

    def cost(self, kind: str, ranks: int, sent: float, case: Case = Case.LIKELY, local: int = 0) -> Cost:
        seconds = (self.start_s + hops(kind, ranks) * self.hop_s + sent / self.bytes_per_s) * PLANNED[case]
        return Cost(seconds, seconds * OVERLAP[case])


@dataclass(frozen=True)
class Curve:
    """One collective among so many ranks, timed at rising numbers of bytes out of each."""

    kind: str
    ranks: int
    sent: list[int]
    seconds: list[Seconds]
    drag_s: list[float]
    span: Span = SURE  # of `seconds`
    drag_span: Span = SURE
    groups: Annotated[int, Meta(ge=1)] = 1  # how many such groups exchanged side by side

    def at(self, sent: float, case: Case = Case.LIKELY) -> Cost:
        beyond = max(sent / self.sent[-1], 1)  # bandwidth rules past the largest message
        seconds, drag_s = (float(np.interp(sent, self.sent, y)) * beyond for y in (self.seconds, self.drag_s))
        seconds, drag_s = seconds * self.span[case], drag_s * self.drag_span[case]
        # A probe cannot rule the worst out: it has not met the model's kernels, and some let nothing past.
        return Cost(seconds, max(drag_s, seconds) if case == Case.WORST else drag_s)


@dataclass(frozen=True)
class Measured:
    """Timings, a probe's or published. A collective that they lack takes the nearest, with its own hops."""

    name: str
    curves: Annotated[list[Curve], Meta(min_length=1)]
    # By the ranks on a node: how much longer the slowest computes when all do, than one alone.
    crowding: dict[Annotated[int, Meta(ge=1)], Span] = field(default_factory=dict)
    # Likewise, on CPUs: what the yardstick takes on the slowest.
    yardstick_s: dict[Annotated[int, Meta(ge=1)], Timings] = field(default_factory=dict)
    one_port_a_node = False  # the probe's ranks all send at once, so any sharing is in its figures

    def cost(self, kind: str, ranks: int, sent: float, case: Case = Case.LIKELY, local: int = 0) -> Cost:
        """If only `local` of the ranks are on this link, the rate is that of so many, and the hops of all."""
        curve = min(self.curves, key=lambda c: (c.kind != kind, apart(c.ranks, local or ranks)))
        more_hops = hops(kind, ranks) / hops(curve.kind, curve.ranks) - 1
        seconds, drag_s = curve.at(sent, case)
        return Cost(seconds + more_hops * min(curve.seconds) * curve.span[case], drag_s)

    def among(self, ranks: int) -> "Measured":
        """With the timings first that were taken on a node about as full as this."""
        return replace(self, curves=sorted(self.curves, key=lambda c: apart(c.ranks * c.groups, ranks)))


def apart(a: int, b: int) -> float:
    """The larger over the smaller."""
    return max(a / b, b / a)


Link = Profile | Measured


def _published(name: str, timings: published.Timings) -> Measured:
    """Nothing ran beside these transfers, so their drag is a share of their time."""
    best, likely, worst = (PUBLISHED[case] * OVERLAP[case] for case in Case)
    curves = [
        Curve(*key, [*times], [*times.values()], [*times.values()], PUBLISHED, (best, likely, worst))
        for key, times in timings.items()
    ]
    return Measured(name, curves)


_SYSTEMS = published.read()
_NAMED: list[Link] = [
    *(_published(name, timings) for name, timings in _SYSTEMS.items()),
    _published("nvlink", _SYSTEMS["h100"]),
    Profile("pcie", 24e9, 2.5e-6),
    Profile("infiniband", 48e9, 4e-6, joins_nodes=True),
    Profile("ethernet", 12e9, 4e-6, joins_nodes=True, one_port_a_node=True),
]
PROFILES = {link.name: link for link in _NAMED}


def link_from(stored: Mapping[str, Any]) -> Link:
    """The reverse of `dataclasses.asdict`."""
    if "curves" in stored:
        return msgspec.convert(stored, Measured, str_keys=True)
    return msgspec.convert(stored, Profile)


class _Site(TypedDict):
    link: dict[str, Any]
    network: dict[str, Any]
    gpus_per_node: Annotated[int, Meta(ge=1)]


def stored_sites(folder: SweepFolder) -> dict[str, Any]:
    """The links that a forecast's folder keeps, by `site_key`. Raises `FolderError` if they are damaged."""
    stored = read_json(folder.links_file) or {"sites": {}}
    with reading(folder.links_file):
        sites = msgspec.convert(stored.get("sites"), dict[str, _Site])
        for site in sites.values():
            link_from(site["link"])
            link_from(site["network"])
    return sites


class Correction(NamedTuple):
    """Factors on what a cluster was assumed to take, as a real sweep has shown them."""

    link: float = 1.0
    network: float = 1.0
    overlap: float = 1.0
    computing: float = 1.0


@dataclass(frozen=True)
class Cluster:
    """Nodes of GPUs, and the links within and between them. Consecutive ranks fill each node."""

    link: Link
    network: Link
    ranks_per_node: int
    correction: Correction = field(default_factory=Correction)

    @classmethod
    def of(cls, config: PointConfig[Any], sites: Mapping[str, Any]) -> "Cluster":
        """Where a point of several ranks would run. `sites` are its folder's `stored_sites`."""
        site = sites[site_key(config)]
        link, per_node = link_from(site["link"]), ranks_per_node(config.n_gpus, site["gpus_per_node"])
        link = link.among(per_node) if isinstance(link, Measured) else link
        return cls(link, link_from(site["network"]), per_node)

    @property
    def crowding(self) -> Span:
        """How much longer a rank computes here than alone."""
        return (isinstance(self.link, Measured) and self._on_a_node(self.link.crowding)) or SURE

    @property
    def yardstick_s(self) -> Timings | None:
        """On the slowest rank of a node, if a probe of CPUs has timed it."""
        return self._on_a_node(self.link.yardstick_s) if isinstance(self.link, Measured) else None

    def _on_a_node(self, by_ranks: Mapping[int, Span]) -> Span | None:
        if not by_ranks or self.ranks_per_node == 1:
            return None
        return by_ranks[min(by_ranks, key=lambda ranks: apart(ranks, self.ranks_per_node))]

    def name(self, ranks: int) -> str:
        used = [self.link.name] * (self.ranks_per_node > 1) + [self.network.name] * (
            ranks > self.ranks_per_node
        )
        return " + ".join(dict.fromkeys(used))

    def cost(
        self, kind: str, group: Sequence[int], rank: int, to: Mapping[int, int], case: Case = Case.LIKELY
    ) -> Cost:
        """For `rank` to do its part of a transfer in `group`. The link and the network work side by side."""
        nodes = [member // self.ranks_per_node for member in group]
        local, sent = nodes.count(home := rank // self.ranks_per_node), sum(to.values())
        if kind in ("all_gather", "all_reduce"):
            # NCCL lays a ring through each port, so the members on a node share its crossing.
            inside = sent if local > 1 else 0
            crossing = sent / local if len(set(nodes)) > 1 else 0
        else:
            inside = sum(size for peer, size in to.items() if peer // self.ranks_per_node == home)
            crossing = sent - inside
        if self.network.one_port_a_node:
            # In a ring or a pipeline, only the ranks at the edge of a node send to the next.
            at_once = group[1] - group[0] if kind in ("shift", "send") else self.ranks_per_node
            crossing *= min(at_once, self.ranks_per_node)
        within = self.link.cost(kind, len(group), inside, case, local) if inside or not crossing else Cost()
        between = self.network.cost(kind, len(set(nodes)), crossing, case) if crossing else Cost()
        by = self.correction
        seconds, drag_s = max(
            (cost.seconds * factor, cost.drag_s * factor)
            for cost, factor in ((within, by.link), (between, by.network))
        )
        return Cost(seconds, drag_s * by.overlap)


def site_key(config: PointConfig[Any]) -> str:
    """Under what a sweep folder keeps the links of a point."""
    site = ForecastSchema.of(config.launcher)
    keys = site.link, site.network, site.gpus_per_node
    env = {name: value for name, value in config.env.items() if Secrets(os.environ).is_plain(name, value)}
    return json.dumps([*keys, config.device, config.threads, env], sort_keys=True)
