"""One extra run under torch's profiler."""

from collections.abc import Callable

import torch

from results.records import Cell
from workloads.base import Rank
from workloads.timer import time_once


def profile(run: Callable[[], object], rank: Rank) -> dict[str, Cell]:
    """Saves this rank's Chrome trace, and returns columns for the point's row."""
    with torch.profiler.profile() as profiler:
        latency = time_once(run, rank)
    profiler.export_chrome_trace(str(rank.directory / f"rank{rank.index}.trace.json"))
    return {"profiled_s": max(rank.gather(latency))}
