"""This module times the runs of every workload."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from workloads import memory
from workloads.base import Rank, Reading
from workloads.runtime import freezes


@dataclass(frozen=True)
class Timing:
    warmup_s: float
    latencies_s: list[float]
    sent_bytes: int | None  # in one run
    peak_memory_bytes: int | None  # over the timed runs
    device_memory_bytes: int | None = None  # after them
    frozen_s: float = 0.0  # of the timed runs, on this rank's node


def measure(run: Callable[[], object], rank: Rank, warmup_runs: int, repeats: int) -> Timing:
    """Call `run` for the warm-up and then for the timed repeats, and return what was measured."""
    warmup_s = sum(time_once(run, rank) for _ in range(warmup_runs))
    gc.collect()
    memory.reset_peak(rank.device)
    sent_before = rank.mesh.traffic.sent_bytes
    readings: list[Reading] = []

    def run_and_read() -> None:
        result = run()
        if isinstance(result, Reading):
            readings.append(result)

    frozen_before = freezes.seconds()
    latencies = [time_once(run_and_read, rank) for _ in range(repeats)]
    frozen_s = max(0.0, freezes.seconds() - frozen_before)
    if readings:
        peak = max(reading.peak_memory_bytes or 0 for reading in readings) or None
        return Timing(warmup_s, [reading.latency_s for reading in readings], None, peak, frozen_s=frozen_s)
    sent = (rank.mesh.traffic.sent_bytes - sent_before) // repeats
    peak, in_use = memory.peak_bytes(rank.device), memory.device_bytes(rank.device)
    return Timing(warmup_s, latencies, sent, peak, in_use, frozen_s)


def time_once(run: Callable[[], object], rank: Rank) -> float:
    """Time one run, from a barrier of all ranks until this rank's kernels and transfers have finished."""
    _finish(rank)
    if rank.world_size > 1:
        dist.barrier(rank.control)
    start = time.perf_counter()
    run()
    _finish(rank)
    return time.perf_counter() - start


def _finish(rank: Rank) -> None:
    rank.mesh.traffic.drain()
    if rank.device.type == "cuda":
        torch.cuda.synchronize(rank.device)
