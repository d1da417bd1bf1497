"""This module estimates the GPU memory that a rank uses outside torch's allocator.

docs/forecast.md gives the source of each figure.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from parallel.layout import Axis
from parallel.mesh import shape_of
from workloads.forecast.links import Cluster, Link
from workloads.forecast.simulation import group_of
from workloads.forecast.trace import Start, Traced

_MIB = 2**20
CONTEXT = 777 * _MIB
_NCCL = 104 * _MIB  # the library's code, which is loaded once
_COMMUNICATOR = 390 * _MIB  # before it has connected to anyone
_CONNECTION = 12 * _MIB  # one channel to one peer, both ways
_SWITCHED = 32 * _MIB  # for each member on the node, to reduce within NVSwitch
_CHANNELS_TO_OTHER_NODES = 2
_PCIE_BYTES_PER_S = 64e9  # at most: 16 lanes of PCIe 5.0


class _Channels(NamedTuple):
    collective: int
    to_a_peer: int


_NVLINK, _PCIE = _Channels(24, 32), _Channels(4, 2)


def outside_allocator(traced: Traced, cluster: Cluster | None) -> int | None:
    """Return the bytes of the CUDA context and of NCCL's buffers for this layout, or None on a CPU."""
    if not traced.on_gpu:
        return None
    if cluster is None:
        return CONTEXT
    shape = shape_of(traced.layout)
    kinds: dict[Axis, set[str]] = defaultdict(set)
    for role in traced.roles:
        for event in role.events:
            if isinstance(event, Start):
                kinds[event.axis].add(event.kind)
    if Axis.DATA in shape:
        kinds[Axis.DATA].add("all_gather")  # of the samples, once the timed runs are over
    channels = _channels(cluster.link)
    total = CONTEXT + _NCCL
    if traced.layout.vae and len(shape) > 1:  # the tiles are gathered in a group of all ranks
        total += _communicator(len(traced.traces), cluster.ranks_per_node, {"all_gather"}, channels)
    elif traced.layout.vae:
        kinds[next(iter(shape))].add("all_gather")
    for axis, used in kinds.items():
        group = group_of(0, axis, shape)
        local = sum(member < cluster.ranks_per_node for member in group)
        if axis == Axis.PIPEFUSION:  # torch makes a communicator for each pair that sends and receives
            pair = _communicator(2, min(local, 2), {"send"}, channels)
            total += min(len(group) - 1, 2) * pair
        else:
            total += _communicator(len(group), local, used, channels)
    return total


def _channels(link: Link) -> _Channels:
    """Return NCCL's channel counts for a link. A link that is faster than PCIe is taken for NVLink."""
    sent = 64 * _MIB
    return _NVLINK if sent > _PCIE_BYTES_PER_S * link.cost("all_to_all", 2, sent).seconds else _PCIE


def _communicator(members: int, local: int, kinds: Collection[str], channels: _Channels) -> int:
    """Return the bytes of a communicator of `members` ranks, of which `local` are on this node."""
    connections = switched = 0
    # A shift is an all-to-all with empty parts, and NCCL connects for those too.
    if any(kind in kinds for kind in ("all_to_all", "shift", "send")):
        connections += (local - 1) * channels.to_a_peer + (members - local) * _CHANNELS_TO_OTHER_NODES
    if "all_gather" in kinds or "all_reduce" in kinds:
        connections += channels.collective  # a ring
    if "all_reduce" in kinds:
        connections += min(members - 1, 2) * channels.collective  # a tree: up, and down
        switched = local if local > 2 and channels is _NVLINK else 0
    return _COMMUNICATOR + connections * _CONNECTION + switched * _SWITCHED
