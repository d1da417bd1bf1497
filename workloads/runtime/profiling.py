"""This module profiles one extra run, and measures the share of it that was spent waiting for transfers."""

import json
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

import torch

from results.store.files import atomically
from results.store.records import Cell
from workloads.base import Rank
from workloads.runtime.timer import time_once

Span = tuple[float, float]
Event = dict[str, Any]

_START = "shardsweep: run"
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_SLACK_US = 5  # a kernel may be seen to start just before the one that it waited for has ended


def profile(run: Callable[[], object], rank: Rank) -> dict[str, Cell]:
    """Profile one run, save this rank's Chrome trace, and return columns for the point's row."""

    def marked() -> None:
        with torch.profiler.record_function(_START):
            run()

    on_gpu = rank.device.type == "cuda"
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]) as profiler:
        latency = time_once(marked, rank)
    with atomically(rank.directory / f"rank{rank.index}.trace.json") as scratch:
        profiler.export_chrome_trace(str(scratch))
        # Kernel names go into the file as they are, whatever their bytes.
        events = json.loads(scratch.read_text(errors="replace"), strict=False)["traceEvents"]

    latencies, waits = zip(*rank.gather((latency, waiting_s(events, on_gpu))), strict=True)
    share = None if None in waits else statistics.mean(waits) / max(latencies)
    return {"profiled_s": max(latencies), "comm_share": share}


def waiting_s(events: list[Event], on_gpu: bool) -> float | None:
    """Return how long a rank was idle because of transfers, or None if its trace shows no computation.

    On a GPU only kernels are read. A CUDA graph's replay shows nothing else, and the host runs ahead anyway.
    """
    events = [event for event in events if event.get("ph") == "X"]
    if on_gpu:
        work = [event for event in events if event.get("cat") in _DEVICE_WORK]
        transfers = [event for event in work if _is_nccl(event)]
        compute = [event for event in work if not _is_nccl(event)]
    else:
        mark = next(event for event in events if event["name"] == _START)
        events = [event for event in events if event["ts"] >= mark["ts"]]  # not the timer's barrier
        transfers = [event for event in events if event["name"].startswith(("gloo:", "c10d::"))]
        # gloo's own threads copy tensors too.
        on_main_thread = [event for event in events if event["tid"] == mark["tid"]]
        compute = [event for event in on_main_thread if event["name"].startswith("aten::")]
    return _held_up(_spans(transfers), _spans(compute)) / 1e6 if compute else None


def _held_up(transfers: list[Span], compute: list[Span]) -> float:
    """Return the total length of the pauses in computation that transfers caused.

    A pause is put down to the transfers that end in it. The rank is not waiting for a transfer that is merely
    under way, such as a receive that was posted early.
    """
    busy = _union(compute)
    starts = [start for start, _ in busy]
    waits = []
    for start, end in transfers:
        before = bisect_left(starts, end - _SLACK_US)
        waits.append((max(start, busy[before - 1][1]) if before else start, end))
    return sum(end - start for start, end in _union(wait for wait in waits if wait[0] < wait[1]))


def _union(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def _spans(events: list[Event]) -> list[Span]:
    return [(event["ts"], event["ts"] + event["dur"]) for event in events]


def _is_nccl(event: Event) -> bool:
    return event["name"].removeprefix("void ").startswith(("nccl", "rccl"))
