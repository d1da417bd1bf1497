"""This module describes a layout, which says how many ranks each strategy gets."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate, pairwise


class Axis(StrEnum):
    """An Axis is a way to split work over ranks."""

    ULYSSES = "ulysses"
    RING = "ring"
    TENSOR = "tensor"
    PATCH = "patch"
    PIPEFUSION = "pipefusion"
    CFG = "cfg"
    DATA = "data"
    FSDP = "fsdp"

    def __repr__(self) -> str:
        return repr(self.value)  # as a key of `Layout.degrees`, it is printed and compared as text


AXES = tuple(Axis)
SEQUENCE_AXES = (Axis.PATCH, Axis.RING, Axis.ULYSSES)  # their ranks split the tokens, and have equal weights
OPTIONS = ("sync_mode", "num_patches", "warmup_steps", "vae", "shard_weights")

ASYNC = "corrected_async_gn"
# DistriFusion's `_gn` modes differ only in GroupNorm statistics, and a transformer has no GroupNorm.
SYNC_MODES = {
    "full_sync": "full_sync",
    "no_sync": "no_sync",
    **dict.fromkeys((ASYNC, "async_gn", "separate_gn", "sync_gn"), ASYNC),
}


@dataclass(frozen=True)
class Layout:
    """A Layout holds each axis's degree, the lossy strategies' options, and whether the VAE or weights are
    split.
    """

    ulysses: int = 1
    ring: int = 1
    tensor: int = 1
    patch: int = 1
    pipefusion: int = 1
    cfg: int = 1
    data: int = 1
    fsdp: int = 1
    sync_mode: str | None = None
    num_patches: int | None = None
    warmup_steps: int | None = None
    vae: bool = False
    shard_weights: bool = False  # FSDP over the ranks of the sequence split, whereas `fsdp` adds ranks

    @property
    def degrees(self) -> dict[Axis, int]:
        """The degree of each axis that has more than one rank."""
        return {axis: degree for axis in AXES if (degree := getattr(self, axis)) > 1}

    @property
    def world_size(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def splits_blocks(self) -> bool:
        """Whether a rank keeps only a share of each block's weights."""
        return self.tensor > 1 or self.shard_weights

    @property
    def weight_shards(self) -> int:
        """The number of ranks over which `shard_weights` spreads each block."""
        return math.prod(getattr(self, axis) for axis in SEQUENCE_AXES) if self.shard_weights else 1

    @property
    def strategy(self) -> str:
        return "+".join(self.degrees) or "single"

    def canonical(self) -> "Layout":
        """Fill in the options that this layout uses and drop the rest, so equal layouts compare equal."""
        sync_mode = SYNC_MODES[self.sync_mode or ASYNC] if self.patch > 1 else None
        num_patches = (self.num_patches or self.pipefusion) if self.pipefusion > 1 else None
        stale = sync_mode not in (None, "full_sync") or num_patches not in (None, 1)
        warmup_steps = (self.warmup_steps or 1) if stale else None
        used = replace(self, sync_mode=sync_mode, num_patches=num_patches, warmup_steps=warmup_steps)
        return replace(used, shard_weights=self.weight_shards > 1)

    def exact_steps(self, steps: int) -> int:
        """Return how many of the first `steps` give one rank's result, up to rounding."""
        return min(steps, self.canonical().warmup_steps or steps)

    def __str__(self) -> str:
        options = {option: value for option in OPTIONS if (value := getattr(self, option))}
        return (
            " ".join(f"{key}={value}" for key, value in [*self.degrees.items(), *options.items()])
            or "one rank"
        )


def shares(total: int, parts: int) -> list[int]:
    """Divide `total` into sizes that differ by at most one, the larger first: 10 in 4 is 3, 3, 2, 2."""
    size, extra = divmod(total, parts)
    return [size + (part < extra) for part in range(parts)]


def ranks_per_node(ranks: int, most: int) -> int:
    """Return how many ranks each node gets, on the fewest nodes that can all get the same number.

    For example, 6 ranks with at most 4 on a node become 2 nodes of 3.
    """
    return max(count for count in range(1, min(most, ranks) + 1) if ranks % count == 0)


def cut(whole: range, parts: int, unit: int = 1) -> list[range]:
    """Cut a range into consecutive ranges of nearly equal length, each a multiple of `unit`."""
    edges = accumulate((unit * size for size in shares(len(whole) // unit, parts)), initial=whole.start)
    return [range(start, stop) for start, stop in pairwise(edges)]
