"""This module opens a layout's process groups."""

import math
from collections.abc import Container
from datetime import timedelta
from itertools import chain

import torch
import torch.distributed as dist

from parallel.comm import Group, Traffic
from parallel.layout import SEQUENCE_AXES, Axis, Layout

# Slowest-varying first, as in xDiT: the axes that talk most get neighbouring ranks.
ORDER = (Axis.DATA, Axis.FSDP, Axis.CFG, Axis.PIPEFUSION, Axis.PATCH, Axis.RING, Axis.ULYSSES, Axis.TENSOR)


def shape_of(layout: Layout) -> dict[Axis, int]:
    """Return the degrees of the axes in use. Ranks are numbered like the cells of an array of this shape."""
    return {axis: layout.degrees[axis] for axis in ORDER if axis in layout.degrees}


def spanned_by(axis: Axis, shape: Container[Axis]) -> tuple[Axis, ...]:
    """Return the axes that the group of `axis` spans.

    FSDP without a degree spans those of the sequence split.
    """
    return (axis,) if axis in shape else tuple(other for other in SEQUENCE_AXES if other in shape)


class ProcessGroups:
    """ProcessGroups opens the process groups of one layout at a time. All ranks must make the same calls.

    An NCCL communicator takes seconds to make, so the groups stay while the degrees do. It also holds up to
    gigabytes outside torch's allocator, so they are destroyed when the degrees change.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.timeout = timeout
        self._shape: dict[Axis, int] = {}
        self._sharded = False
        self._open: dict[tuple[Axis, ...], dist.ProcessGroup] = {}

    def switch_to(self, shape: dict[Axis, int], sharded: bool = False) -> None:
        """Destroy the open groups, unless they are those of this shape.

        No CUDA graph that uses the old groups may be alive: it would keep them from closing.
        """
        if (shape, sharded) != (self._shape, self._sharded):
            for group in self._open.values():
                dist.destroy_process_group(group)
            self._shape, self._sharded, self._open = shape, sharded, {}

    def along(self, *axes: Axis) -> dist.ProcessGroup:
        """Return the group of this rank and of those that differ from it only along these axes.

        Sharded weights travel in a separate group, or attention's transfers would queue behind them.
        """
        if axes not in self._open:
            spanned = chain.from_iterable(spanned_by(axis, self._shape) for axis in axes)
            dims = [list(self._shape).index(axis) for axis in spanned]
            sizes = list(self._shape.values())
            ranks = torch.arange(math.prod(sizes)).view(sizes).movedim(dims, list(range(-len(dims), 0)))
            members = ranks.reshape(-1, math.prod(sizes[dim] for dim in dims)).tolist()
            self._open[axes] = dist.new_subgroups_by_enumeration(members, self.timeout)[0]
        return self._open[axes]


class Mesh:
    """A Mesh has a `Group` for each axis, all counted in one `Traffic`. All ranks must build it together."""

    def __init__(self, layout: Layout, device_type: str, groups: ProcessGroups | None = None) -> None:
        self.layout, self.device_type = layout.canonical(), device_type
        self.traffic, self._groups = Traffic(), groups or ProcessGroups()
        self._groups.switch_to(shape_of(self.layout), self.layout.shard_weights)
        used = set(layout.degrees)
        if self.layout.shard_weights:
            used.add(Axis.FSDP)

        def group(axis: Axis) -> Group:
            return self._connect(axis) if axis in used else Group(self.traffic)

        self.ulysses, self.ring, self.tensor = group(Axis.ULYSSES), group(Axis.RING), group(Axis.TENSOR)
        self.patch, self.pipefusion = group(Axis.PATCH), group(Axis.PIPEFUSION)
        self.cfg, self.data, self.fsdp = group(Axis.CFG), group(Axis.DATA), group(Axis.FSDP)

    def everyone(self) -> dist.ProcessGroup:
        """Return a group of all ranks. Unlike the default group, it is destroyed when the layout changes."""
        return self._groups.along(*shape_of(self.layout))

    def _connect(self, axis: Axis) -> Group:
        return Group(self.traffic, self._groups.along(axis))
