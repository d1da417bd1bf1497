"""Latency and bandwidth between the ranks, through the collectives that the layouts use.

Each is timed back to back, and then amid computing, as a layout meets it: threads have gone to sleep, caches
have gone cold, and a transfer in the background takes cores or multiprocessors from the work beside it.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.comm import Group, Transfer
from workloads.base import Rank
from workloads.probe.findings import Finding, attempt
from workloads.runtime.timer import time_once

# Starts a transfer, in the background if asked to, and returns a function that waits for what arrives.
Exchange = Callable[[Group, Tensor, bool], Callable[[], list[Tensor]]]

_BATCH_S = 0.03  # how long a batch of calls amid computing should take
_BATCHES = 5


def _all_reduce(group: Group, x: Tensor, overlap: bool) -> Callable[[], list[Tensor]]:
    total = group.all_reduce(x)
    return lambda: [total]


def _all_gather(group: Group, x: Tensor, overlap: bool) -> Callable[[], list[Tensor]]:
    share = x.chunk(group.size)[group.rank]
    return group.all_gather(share, [len(share)] * group.size, overlap=overlap).wait


def _all_to_all(group: Group, x: Tensor, overlap: bool) -> Callable[[], list[Tensor]]:
    shares = [len(x) // group.size] * group.size
    return partial(_wait, group.all_to_all(x, shares, shares))


def _shift(group: Group, x: Tensor, overlap: bool) -> Callable[[], list[Tensor]]:
    return partial(_wait, group.shift(x, len(x)))


def _there_and_back(group: Group, x: Tensor, overlap: bool) -> Callable[[], list[Tensor]]:
    """Send to a peer and receive from it.

    Ranks half the world apart pair up: on several nodes, that crosses the network. An odd one waits.
    """
    half = group.size // 2
    if group.rank >= 2 * half:
        return lambda: [x]
    peer = (group.rank + half) % (2 * half)
    legs = [partial(group.send, x, peer), partial(group.receive, torch.empty_like(x), peer)]
    first, second = legs if group.rank < half else reversed(legs)
    there = first()
    if not overlap:
        there.wait()
    back = second()
    return lambda: _wait(there, back)[:1]


def _wait(*transfers: Transfer[Tensor]) -> list[Tensor]:
    return [transfer.wait() for transfer in transfers]


_EXCHANGES: dict[str, Exchange] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "shift": _shift,
    "send_receive": _there_and_back,
}
_OVERLAPPED = (_all_gather, _shift, _there_and_back)  # no strategy runs the others in the background


def survey(rank: Rank, sizes: list[int], iterations: int) -> list[Finding]:
    """Every rank must call it. A message is the whole tensor, rounded up to an equal share for each rank."""
    unit = 4 * rank.world_size
    return [
        attempt("links", name, partial(_measure, rank, exchange, size, iterations), message_bytes=size)
        for name, exchange in _EXCHANGES.items()
        for size in (asked + -asked % unit for asked in sizes)
    ]


def _measure(rank: Rank, exchange: Exchange, size: int, iterations: int) -> Finding:
    group, problem = rank.mesh.data, None
    try:
        x = torch.zeros(size // 4, device=rank.device)
        torch.empty_like(x)  # there must be room for the result too
    except RuntimeError as error:
        problem = f"rank {rank.index}: {error}"
    # A rank that gave up alone would leave the others waiting for it.
    if problem := next(filter(None, rank.gather(problem)), None):
        raise RuntimeError(problem)

    def alone() -> None:
        exchange(group, x, False)()

    _seconds(rank, alone, 2)  # the first connects
    before = group.traffic.sent_bytes
    seconds = _seconds(rank, alone, iterations)
    sent = max(rank.gather(group.traffic.sent_bytes - before)) / iterations
    ways = 2 if exchange is _there_and_back else 1
    found: Finding = {"latency_s": seconds / ways, "bytes_per_s": sent / seconds * ways}
    found["blocking_s"] = _added(rank, exchange, x, iterations, None) / ways
    if exchange in _OVERLAPPED:
        found["overlapped_s"] = _added(rank, exchange, x, iterations, seconds)
    return found


def _added(rank: Rank, exchange: Exchange, x: Tensor, iterations: int, behind_s: float | None) -> float:
    """What the exchange adds to a loop that computes. With `behind_s`, twice that much runs beside it."""
    on_gpu = rank.device.type == "cuda"
    side, dtype = (4096, torch.float16) if on_gpu else (384, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=rank.device) / side**0.5

    def compute() -> None:
        F.gelu(matrix @ matrix)

    def loop(exchange: Exchange, products: int) -> None:
        wait = exchange(rank.mesh.data, x.zero_(), behind_s is not None)
        arrived = None if behind_s else wait()
        for _ in range(products):
            compute()
        for part in arrived or wait():
            part.sum()

    compute()
    products = math.ceil(2 * behind_s / _seconds(rank, compute, 2)) if behind_s else 1
    busy, idle = partial(loop, exchange, products), partial(loop, lambda *_: lambda: [x], products)
    count = min(iterations, math.ceil(_BATCH_S / _seconds(rank, busy, 1)))
    added = [_seconds(rank, busy, count) - _seconds(rank, idle, count) for _ in range(_BATCHES)]
    return max(statistics.median(added), 0.0)


def _seconds(rank: Rank, call: Callable[[], None], count: int) -> float:
    """The seconds of one call, on the slowest rank."""

    def calls() -> None:
        for _ in range(count):
            call()

    return max(rank.gather(time_once(calls, rank))) / count
