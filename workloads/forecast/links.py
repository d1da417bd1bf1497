"""This module models how long a transfer takes, within a node and between nodes. It imports no torch."""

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
    drag_s: float = 0.0  # how much it delays the computation that runs beside it


def hops(kind: str, ranks: int) -> int:
    """Return how many messages a collective sends in sequence. All-gather and all-reduce use a ring."""
    return {"all_gather": ranks - 1, "all_reduce": 2 * (ranks - 1)}.get(kind, 1)


@dataclass(frozen=True)
class Profile:
    """A Profile describes a kind of link by its bandwidth and latency. docs/forecast.md has the sources."""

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
    """A Curve holds the timings of one collective on `ranks` ranks, by the bytes that each rank sends."""

    kind: str
    ranks: int
    sent: list[int]
    seconds: list[Seconds]
    drag_s: list[float]
    span: Span = SURE  # of `seconds`
    drag_span: Span = SURE
    groups: Annotated[int, Meta(ge=1)] = 1  # how many such groups exchanged side by side

    def at(self, sent: float, case: Case = Case.LIKELY) -> Cost:
        """Return the interpolated cost of sending `sent` bytes."""
        beyond = max(sent / self.sent[-1], 1)  # past the largest timed message, time grows with size
        seconds = float(np.interp(sent, self.sent, self.seconds)) * beyond * self.span[case]
        drag_s = float(np.interp(sent, self.sent, self.drag_s)) * beyond * self.drag_span[case]
        if case == Case.WORST:
            # The probe did not run the model's kernels, and some kernels leave no room for any overlap.
            drag_s = max(drag_s, seconds)
        return Cost(seconds, drag_s)


@dataclass(frozen=True)
class Measured:
    """A Measured link is described by timings, which come from a probe or were published.

    A collective that was not timed takes the most similar curve, adjusted for its number of hops.
    """

    name: str
    curves: Annotated[list[Curve], Meta(min_length=1)]
    # By the number of ranks on a node: how much slower the slowest one computes than a rank that is alone.
    crowding: dict[Annotated[int, Meta(ge=1)], Span] = field(default_factory=dict)
    # By the same number, on CPUs: the time of the calibration kernel on the slowest rank.
    yardstick_s: dict[Annotated[int, Meta(ge=1)], Timings] = field(default_factory=dict)
    one_port_a_node = False  # the probe's ranks all send at once, so any sharing is in its figures

    def cost(self, kind: str, ranks: int, sent: float, case: Case = Case.LIKELY, local: int = 0) -> Cost:
        """Return the cost of a collective on `ranks` ranks, of which `local` are on this link.

        The bandwidth is that of `local` ranks, and the number of hops is that of all ranks.
        """
        on_link = local or ranks
        curve = min(self.curves, key=lambda timed: (timed.kind != kind, size_ratio(timed.ranks, on_link)))
        more_hops = hops(kind, ranks) / hops(curve.kind, curve.ranks) - 1
        seconds, drag_s = curve.at(sent, case)
        return Cost(seconds + more_hops * min(curve.seconds) * curve.span[case], drag_s)

    def among(self, ranks: int) -> "Measured":
        """Return this link with a preference for the timings that had about `ranks` ranks on their node."""
        return replace(
            self, curves=sorted(self.curves, key=lambda curve: size_ratio(curve.ranks * curve.groups, ranks))
        )


def size_ratio(a: int, b: int) -> float:
    """Return the larger of two sizes divided by the smaller."""
    return max(a / b, b / a)


Link = Profile | Measured


def _published(name: str, timings: published.Timings) -> Measured:
    """Return a link for published timings. No computation ran beside those, so the drag is assumed."""
    best, likely, worst = (PUBLISHED[case] * OVERLAP[case] for case in Case)
    curves = []
    for (kind, ranks), seconds_by_size in timings.items():
        sizes, seconds = list(seconds_by_size), list(seconds_by_size.values())
        curves.append(Curve(kind, ranks, sizes, seconds, seconds, PUBLISHED, (best, likely, worst)))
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
    """Rebuild a link from the dict that `dataclasses.asdict` made of it."""
    if "curves" in stored:
        return msgspec.convert(stored, Measured, str_keys=True)
    return msgspec.convert(stored, Profile)


class _Site(TypedDict):
    link: dict[str, Any]
    network: dict[str, Any]
    gpus_per_node: Annotated[int, Meta(ge=1)]


def stored_sites(folder: SweepFolder) -> dict[str, Any]:
    """Return the links in a forecast's folder, by `site_key`. Raise `FolderError` if they are damaged."""
    stored = read_json(folder.links_file) or {"sites": {}}
    with reading(folder.links_file):
        sites = msgspec.convert(stored.get("sites"), dict[str, _Site])
        for site in sites.values():
            link_from(site["link"])
            link_from(site["network"])
    return sites


class Correction(NamedTuple):
    """A Correction holds the factors by which a real sweep showed the assumed times to be off."""

    link: float = 1.0
    network: float = 1.0
    overlap: float = 1.0
    computing: float = 1.0


@dataclass(frozen=True)
class Cluster:
    """A Cluster is a set of nodes, with links within and between them. Consecutive ranks fill each node."""

    link: Link
    network: Link
    ranks_per_node: int
    correction: Correction = field(default_factory=Correction)

    @classmethod
    def of(cls, config: PointConfig[Any], sites: Mapping[str, Any]) -> "Cluster":
        """Return the cluster on which a multi-rank point would run. `sites` comes from `stored_sites`."""
        site = sites[site_key(config)]
        per_node = ranks_per_node(config.n_gpus, site["gpus_per_node"])
        link = link_from(site["link"])
        if isinstance(link, Measured):
            link = link.among(per_node)
        return cls(link, link_from(site["network"]), per_node)

    @property
    def crowding(self) -> Span:
        """Return how much slower a rank computes on a full node than alone."""
        if not isinstance(self.link, Measured):
            return SURE
        return self._on_a_node(self.link.crowding) or SURE

    @property
    def calibration_s(self) -> Timings | None:
        """Return the calibration kernel's time on a node's slowest rank, if a probe on CPUs has timed it."""
        return self._on_a_node(self.link.yardstick_s) if isinstance(self.link, Measured) else None

    def _on_a_node(self, by_ranks: Mapping[int, Span]) -> Span | None:
        if not by_ranks or self.ranks_per_node == 1:
            return None
        return by_ranks[min(by_ranks, key=lambda ranks: size_ratio(ranks, self.ranks_per_node))]

    def name(self, ranks: int) -> str:
        """Return the names of the links that a layout of `ranks` ranks uses."""
        used = []
        if self.ranks_per_node > 1:
            used.append(self.link.name)
        if ranks > self.ranks_per_node:
            used.append(self.network.name)
        return " + ".join(dict.fromkeys(used))

    def cost(
        self, kind: str, group: Sequence[int], rank: int, to: Mapping[int, int], case: Case = Case.LIKELY
    ) -> Cost:
        """Return the cost of `rank`'s part in a transfer within `group`.

        The node's link and the network carry their shares at the same time, so the slower one decides.
        """
        nodes = [member // self.ranks_per_node for member in group]
        home = rank // self.ranks_per_node
        local = nodes.count(home)
        sent = sum(to.values())
        if kind in ("all_gather", "all_reduce"):
            # NCCL runs a ring through each network port, so a node's ranks share the traffic that leaves it.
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
        factors = self.correction
        slower = max(
            Cost(within.seconds * factors.link, within.drag_s * factors.link),
            Cost(between.seconds * factors.network, between.drag_s * factors.network),
        )
        return Cost(slower.seconds, slower.drag_s * factors.overlap)


def site_key(config: PointConfig[Any]) -> str:
    """Return the key under which a sweep folder stores the links of this point."""
    site = ForecastSchema.of(config.launcher)
    keys = site.link, site.network, site.gpus_per_node
    env = {name: value for name, value in config.env.items() if Secrets(os.environ).is_plain(name, value)}
    return json.dumps([*keys, config.device, config.threads, env], sort_keys=True)
