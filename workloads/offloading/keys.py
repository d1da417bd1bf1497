"""This module checks the key `offload`, and says which blocks it takes off the GPU. It imports no torch."""

import math
from dataclasses import replace
from typing import Any

from parallel.layout import Layout
from workloads.config import PointConfig
from workloads.spec import BadInput, Task, WorkloadSpec


def require_share(share: object) -> None:
    """Raise `BadInput` unless `share` is a number from 0 to 1."""
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise BadInput(f"offload={share!r} must be a share of the blocks, from 0 to 1")


def streamed(share: float, blocks: int) -> set[int]:
    """Return the indices of the blocks that are fetched in every pass.

    They are spread evenly, so that each can arrive while the blocks before it run.
    """
    count = math.ceil(round(share * blocks, 6))
    return {(number + 1) * blocks // count - 1 for number in range(count)}


def on_host(share: float, blocks: int, transformers: int) -> set[int]:
    """Return the indices of the blocks that have a copy in host memory.

    If several transformers take turns, every block has one, since an idle transformer leaves the GPU.
    """
    return streamed(1 if share and transformers > 1 else share, blocks)


def why_not(layout: Layout) -> str | None:
    """Return why this layout cannot be combined with `offload`, or None if it can."""
    if layout.shard_weights:
        return "offload and FSDP both decide where a block's weights are kept; use one of them"
    return None


def task_under(task: Task, config: PointConfig[Any], spec: type[WorkloadSpec]) -> Task:
    """Return the task, marked as skipped if the point's `offload` cannot be honoured."""
    if not config.offload:
        return task
    reason = why_not(config.layout)
    if not spec.OFFLOADABLE:
        reason = f"workload={config.workload.name} has no diffusion transformer to offload"
    elif config.cuda_graph:
        reason = "cuda_graph=true would hold on to the GPU memory that offload frees"
    return replace(task, skipped=task.skipped or reason)
