"""What a transfer costs, within a node and between nodes. No torch."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


def hops(kind: str, ranks: int) -> int:
    """How many messages follow one another. All-gather and all-reduce go round a ring."""
    return {"all_gather": ranks - 1, "all_reduce": 2 * (ranks - 1)}.get(kind, 1)


@dataclass(frozen=True)
class Profile:
    """A kind of hardware. docs/forecast.md gives the source of the figures."""

    name: str
    bytes_per_s: float  # out of one GPU
    hop_s: float
    joins_nodes: bool = False
    one_port_a_node: bool = False
    start_s: float = 10e-6

    def seconds(self, kind: str, ranks: int, sent: float) -> float:
        return self.start_s + hops(kind, ranks) * self.hop_s + sent / self.bytes_per_s


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("nvlink", 18 * 20.6e9, 1.9e-6),
        Profile("pcie", 24e9, 2.5e-6),
        Profile("infiniband", 48e9, 4e-6, joins_nodes=True),
        Profile("ethernet", 12e9, 4e-6, joins_nodes=True, one_port_a_node=True),
    )
}


@dataclass(frozen=True)
class Curve:
    """One collective among so many ranks, timed at rising numbers of bytes out of each."""

    kind: str
    ranks: int
    sent: list[float]
    seconds: list[float]

    def at(self, sent: float) -> float:
        above = bisect_left(self.sent, sent)
        if above == 0:
            return self.seconds[0]
        if above == len(self.sent):  # bandwidth rules from here on
            return self.seconds[-1] * sent / self.sent[-1]
        (x0, x1), (y0, y1) = self.sent[above - 1 : above + 1], self.seconds[above - 1 : above + 1]
        return y0 + (y1 - y0) * (sent - x0) / (x1 - x0)


@dataclass(frozen=True)
class Measured:
    """A probe's timings. A collective that it did not time takes the nearest, with its own hops."""

    name: str
    curves: list[Curve]
    one_port_a_node = False  # the probe's ranks all send at once, so any sharing is in its figures

    def seconds(self, kind: str, ranks: int, sent: float) -> float:
        curve = min(self.curves, key=lambda c: (c.kind != kind, max(c.ranks / ranks, ranks / c.ranks)))
        hop_s = min(curve.seconds) / hops(curve.kind, curve.ranks)
        return curve.at(sent) + hop_s * (hops(kind, ranks) - hops(curve.kind, curve.ranks))


Link = Profile | Measured


def link_from(stored: Mapping[str, Any]) -> Link:
    """The reverse of `dataclasses.asdict`."""
    if "curves" in stored:
        return Measured(stored["name"], [Curve(**curve) for curve in stored["curves"]])
    return Profile(**stored)


@dataclass(frozen=True)
class Cluster:
    """Consecutive ranks fill each node."""

    link: Link
    network: Link
    ranks_per_node: int

    def name(self, ranks: int) -> str:
        used = [self.link.name] * (self.ranks_per_node > 1) + [self.network.name] * (
            ranks > self.ranks_per_node
        )
        return " + ".join(dict.fromkeys(used))

    def seconds(self, kind: str, group: Sequence[int], rank: int, to: Mapping[int, int]) -> float:
        """For `rank` to do its part of a transfer in `group`. The link and the network work side by side."""
        nodes = [member // self.ranks_per_node for member in group]
        home, sent = rank // self.ranks_per_node, sum(to.values())
        if kind in ("all_gather", "all_reduce"):
            # NCCL lays a ring through each port, so the members on a node share its crossing.
            inside = sent if nodes.count(home) > 1 else 0
            crossing = sent / nodes.count(home) if len(set(nodes)) > 1 else 0
        else:
            inside = sum(size for peer, size in to.items() if peer // self.ranks_per_node == home)
            crossing = sent - inside
        if self.network.one_port_a_node:
            crossing *= self.ranks_per_node
        within = self.link.seconds(kind, len(group), inside) if inside or not crossing else 0
        return max(within, self.network.seconds(kind, len(set(nodes)), crossing) if crossing else 0)


def site_key(config: Mapping[str, Any]) -> str:
    """Under what a sweep folder keeps the links of a point."""
    keys = [config["launcher"][key] for key in ("link", "network", "gpus_per_node")]
    return json.dumps([*keys, config["device"], config["threads"], config["env"]], sort_keys=True)
