"""This module decides which layouts can run a task, and says why the others cannot."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

from parallel.layout import AXES, Axis, Layout

# `cfg`, `data` and `fsdp` combine with everything.
UNSUPPORTED_PAIRS = frozenset(
    frozenset(pair)
    for pair in [
        (Axis.PATCH, Axis.ULYSSES),
        (Axis.PATCH, Axis.RING),
        (Axis.PATCH, Axis.TENSOR),
        (Axis.PATCH, Axis.PIPEFUSION),
        (Axis.TENSOR, Axis.PIPEFUSION),
    ]
)
_FSDP_AS_SWITCH = "; parallel.fsdp=true shards its weights over the ranks of ulysses, ring or patch"


@dataclass(frozen=True)
class Limits:
    """Limits holds what the rules need to know about a task. A size that is None sets no limit."""

    axes: tuple[Axis, ...] = ()
    unsupported_pairs: frozenset[frozenset[Axis]] = UNSUPPORTED_PAIRS
    ruled_out: tuple[tuple[Axis, str], ...] = ()  # axes that this task cannot use, each with why
    heads: int | None = None
    mlp_width: int | None = None
    blocks: int | None = None
    rows: int | None = None  # the token grid; a plain sequence is `rows` tokens of one column
    columns: int = 1
    batch: int | None = None
    without_cfg: str | None = None  # why there are no two guidance branches to split
    whole_latent: str | None = None  # why the sampler cannot step a part of the latent alone
    shards_weights: bool = False  # whether it takes `shard_weights`
    without_stale: str | None = None  # why no layout may reuse the last step's keys


def why_not(layout: Layout, limits: Limits) -> str | None:
    """Return the first rule that `layout` breaks, with its numbers, or None if it can run."""
    return next(_broken_rules(layout.canonical(), limits), None)


def _broken_rules(layout: Layout, limits: Limits) -> Iterator[str]:
    for axis in layout.degrees:
        if axis not in limits.axes:
            instead = _FSDP_AS_SWITCH if axis == Axis.FSDP and limits.shards_weights else ""
            yield f"this workload has no {axis} axis (it has: {', '.join(limits.axes) or 'none'}){instead}"
    if layout.shard_weights and not limits.shards_weights:
        instead = ": give parallel.fsdp a number of ranks" if Axis.FSDP in limits.axes else ""
        yield f"this workload cannot shard its weights over the ranks of a sequence split{instead}"
    yield from (reason for axis, reason in limits.ruled_out if axis in layout.degrees)
    if layout.warmup_steps and limits.without_stale:
        yield limits.without_stale
    for pair in combinations(layout.degrees, 2):
        if frozenset(pair) in limits.unsupported_pairs:
            yield f"{pair[0]} cannot be combined with {pair[1]}"
    yield from _head_rules(layout, limits)
    yield from _token_rules(layout, limits)
    yield from _batch_rules(layout, limits)
    if limits.blocks and layout.pipefusion > limits.blocks:
        yield f"a stage needs a block: {layout.pipefusion} stages for {limits.blocks} blocks"


def _head_rules(layout: Layout, limits: Limits) -> Iterator[str]:
    if limits.heads:
        left = limits.heads // layout.tensor
        if limits.heads % layout.tensor:
            yield f"tensor must divide the heads: {layout.tensor} does not divide {limits.heads}"
        elif left % layout.ulysses and layout.tensor > 1:
            yield (
                "ulysses must divide the heads left after the tensor split: "
                f"{layout.ulysses} does not divide {limits.heads} / {layout.tensor} = {left}"
            )
        elif left % layout.ulysses:
            yield f"ulysses must divide the heads: {layout.ulysses} does not divide {left}"
    if limits.mlp_width and limits.mlp_width % layout.tensor:
        yield f"tensor must divide the MLP width: {layout.tensor} does not divide {limits.mlp_width}"


def _token_rules(layout: Layout, limits: Limits) -> Iterator[str]:
    patches = layout.num_patches or 1
    if patches > 1 and limits.whole_latent:
        yield f"{limits.whole_latent}, so it cannot step {patches} patches apart"
    if limits.rows is None:
        return
    if (bands := max(patches, layout.patch)) > limits.rows:
        yield f"a patch needs a row of tokens: {bands} patches for {limits.rows} rows"
    ranks, tokens = layout.ulysses * layout.ring, limits.rows // patches * limits.columns
    if ranks > tokens:
        where = " in the smallest patch" if patches > 1 else ""
        yield f"a rank needs a token: {ranks} ranks for {tokens} tokens{where}"


def _batch_rules(layout: Layout, limits: Limits) -> Iterator[str]:
    if layout.cfg > 1 and limits.without_cfg:
        yield f"cfg needs two guidance branches, but {limits.without_cfg}"
    if layout.cfg > 2:
        yield f"cfg splits two guidance branches, so it is 1 or 2, not {layout.cfg}"
    replicas = layout.data * layout.fsdp
    if limits.batch and replicas > limits.batch:
        yield (
            f"a replica needs a sample: {replicas} replicas for a batch of {limits.batch} "
            f"(set workload.batch_size={replicas} or more)"
        )
    if replicas > 1 and limits.whole_latent:
        yield f"{limits.whole_latent}, so {replicas} replicas would not give one rank's result"


@lru_cache(maxsize=256)
def valid_layouts(world_size: int, limits: Limits, options: Layout = Layout()) -> tuple[Layout, ...]:  # noqa: B008
    """Return every layout of `world_size` ranks that can run. Each takes its options from `options`."""

    def grow(layout: Layout, axes: tuple[Axis, ...]) -> Iterator[Layout]:
        # More ranks never fix a broken rule, so a broken start ends the branch.
        if why_not(layout, limits):
            return
        left = world_size // layout.world_size
        if left == 1:
            yield layout.canonical()
        elif axes:
            for degree in range(left, 0, -1):
                if left % degree == 0:
                    yield from grow(with_degrees(layout, {axes[0]: degree}), axes[1:])

    return tuple(grow(with_degrees(options, dict.fromkeys(AXES, 1)), AXES))


def with_degrees(layout: Layout, degrees: Mapping[Axis, int]) -> Layout:
    return replace(layout, **degrees)  # type: ignore[arg-type]


def closest_of_size(layout: Layout, world_size: int, limits: Limits) -> list[Layout]:
    """Return the valid layouts of `world_size` ranks, those most like `layout` first."""

    def distance(other: Layout) -> tuple[float, int]:
        apart = sum(abs(math.log2(getattr(other, axis) / getattr(layout, axis))) for axis in AXES)
        return round(apart, 6), len(other.degrees)

    return sorted(valid_layouts(world_size, limits), key=distance)


def nearest(layout: Layout, limits: Limits) -> list[Layout]:
    """Suggest a few layouts that can run: with one degree lowered or raised, or others of as many ranks."""
    found = []
    for axis, degree in layout.degrees.items():
        for degrees in (range(degree - 1, 0, -1), range(degree + 1, 2 * degree)):
            turned = (with_degrees(layout, {axis: other}).canonical() for other in degrees)
            found.append(next((other for other in turned if not why_not(other, limits)), None))
    neighbours = [other for other in found if other][:2]
    return list(dict.fromkeys(neighbours + closest_of_size(layout, layout.world_size, limits)[:2]))
