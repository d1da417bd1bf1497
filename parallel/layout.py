"""How many ranks each strategy gets."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate, pairwise


class Axis(StrEnum):
    """A way to split work over ranks."""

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
    """The degree of each axis, the options of the stale strategies, and what else is shared out."""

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
    shard_weights: bool = False  # FSDP over the ranks of the sequence split. The `fsdp` axis brings its own

    @property
    def degrees(self) -> dict[Axis, int]:
        """The axes in use."""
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
        """Among how many ranks `shard_weights` shares out each block."""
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
        """How many of the first `steps` equal one rank's, up to rounding."""
        return min(steps, self.canonical().warmup_steps or steps)

    def __str__(self) -> str:
        options = {option: value for option in OPTIONS if (value := getattr(self, option))}
        return (
            " ".join(f"{key}={value}" for key, value in [*self.degrees.items(), *options.items()])
            or "one rank"
        )


def shares(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first: 28 over 8 is 4, 4, 4, 4, 3, 3, 3, 3."""
    size, extra = divmod(total, parts)
    return [size + (part < extra) for part in range(parts)]


def ranks_per_node(ranks: int, most: int) -> int:
    """How many ranks each node gets.

    On the fewest nodes that all get the same number: 6 ranks at 4 a node is 2 × 3.
    """
    return max(count for count in range(1, min(most, ranks) + 1) if ranks % count == 0)


def cut(whole: range, parts: int, unit: int = 1) -> list[range]:
    """Consecutive near-equal ranges, each a multiple of `unit` long."""
    edges = accumulate((unit * size for size in shares(len(whole) // unit, parts)), initial=whole.start)
    return [range(start, stop) for start, stop in pairwise(edges)]
