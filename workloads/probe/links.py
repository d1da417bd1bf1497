"""Latency and bandwidth between the ranks, through the collectives that the layouts use.

Each is timed back to back, and then amid computing, as a layout meets it: threads have gone to sleep, caches
have gone cold, and a transfer in the background takes cores or multiprocessors from the work beside it.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.comm import Group, Traffic, Transfer
from results.tables.stats import median_interval
from workloads.base import Rank
from workloads.probe.filler import calibration_work, filler
from workloads.probe.findings import Finding, attempt, finding
from workloads.runtime.timer import time_once

T = TypeVar("T")

# Starts a transfer, in the background if asked to, and returns a function that waits for what arrives.
Exchange = Callable[[Group, Tensor, bool], Callable[[], list[Tensor]]]

_BATCH_S = 0.03  # how long a batch of calls amid computing should take
_LARGE_BYTES = [1 << 26, 1 << 28]  # NVLink reaches its full rate only at these sizes
_LARGE_ITERATIONS = 3
_BATCHES = 8  # the fewest whose median's interval leaves out the slowest and the fastest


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


def survey(rank: Rank, sizes: list[int], iterations: int, for_forecast: bool = False) -> list[Finding]:
    """Every rank must call it. A message is the whole tensor, rounded up to an equal share for each rank.

    `for_forecast` adds smaller groups, side by side as in a hybrid layout, how ranks slow one another, and
    on GPUs large messages.
    """
    calls = dict.fromkeys(sizes, iterations)
    if for_forecast and rank.device.type == "cuda":
        calls |= {size: min(iterations, _LARGE_ITERATIONS) for size in _LARGE_BYTES if size not in calls}
    world, unit = rank.world_size, 4 * rank.world_size
    parts = [2**power for power in range(1, world.bit_length()) if 2**power < world and not world % 2**power]
    smaller = [dist.new_subgroups(size)[0] for size in parts] if for_forecast else []
    compute, message = filler(rank.device, world), cache(partial(_message, rank))
    trials: list[_Trial] = []

    def begin(row: Finding, group: Group, exchange: Exchange, size: int, iterations: int) -> Finding:
        seconds, sent = _back_to_back(rank, group, exchange, message(size), iterations)
        added = partial(_added, rank, group, exchange, message(size), compute, iterations)
        ways = 2 if exchange is _there_and_back else 1
        own = [_Trial(row, "blocking", added(None), ways)]
        trials.extend(own + ([_Trial(row, "overlapped", added(seconds))] if exchange in _OVERLAPPED else []))
        return {"latency_s": seconds / ways, "bytes_per_s": sent / seconds * ways}

    rows = []
    for group in (rank.mesh.data, *(Group(rank.mesh.traffic, one) for one in smaller)):
        for name, exchange in _EXCHANGES.items():
            if exchange is _there_and_back and group.size < world:
                continue  # it is between pairs already
            for asked, count in calls.items():
                rows.append(row := Finding())
                run = partial(begin, row, group, exchange, size := asked + -asked % unit, count)
                row |= attempt("links", name, run, message_bytes=size, group_ranks=group.size)
    if for_forecast:
        rows.append(row := finding("crowding", "computing"))
        trials += [_Trial(row, name, batch) for name, batch in _crowding(rank).items()]

    # In turns, so that a slow spell of the machine spoils one batch of each, and not all batches of one.
    for _ in range(_BATCHES):
        for trial in trials:
            trial.seconds.append(max(trial.batch(), 0.0) / trial.ways)
    for trial in trials:
        trial.fill_in()
    for one in smaller:
        dist.destroy_process_group(one)
    return rows


@dataclass
class _Trial:
    """A figure of a row, timed in batches."""

    row: Finding
    name: str
    batch: Callable[[], float]
    ways: int = 1
    seconds: list[float] = field(default_factory=list)

    def fill_in(self) -> None:
        self.row[f"{self.name}_s"] = statistics.median(self.seconds)
        self.row[f"{self.name}_low_s"], self.row[f"{self.name}_high_s"] = median_interval(self.seconds)


def _message(rank: Rank, size: int) -> Tensor:
    problem = None
    try:
        x = torch.zeros(size // 4, device=rank.device)
        torch.empty_like(x)  # there must be room for the result too
    except RuntimeError as error:
        problem = f"rank {rank.index}: {error}"
    # A rank that gave up alone would leave the others waiting for it.
    if problem := next(filter(None, rank.gather(problem)), None):
        raise RuntimeError(problem)
    return x


def _back_to_back(
    rank: Rank, group: Group, exchange: Exchange, x: Tensor, iterations: int
) -> tuple[float, float]:
    """The seconds of one exchange, and the most bytes that a rank sends in it."""

    def alone() -> None:
        exchange(group, x, False)()

    _seconds(rank, alone, 2)  # the first connects
    before = group.traffic.sent_bytes
    seconds = _seconds(rank, alone, iterations)
    return seconds, max(rank.gather(group.traffic.sent_bytes - before)) / iterations


class _Silent(Group):
    """Prepares each transfer and starts none. A forecast's traces have timed that much already."""

    def _start(self, kind: str, to: dict[int, int], result: T, issue: Callable[[], Any]) -> Transfer[T]:
        return Transfer(self.traffic, None, result)


def _added(
    rank: Rank,
    group: Group,
    exchange: Exchange,
    x: Tensor,
    compute: Callable[[], None],
    iterations: int,
    behind_s: float | None,
) -> Callable[[], float]:
    """Times what the exchange adds to a loop that computes. With `behind_s`, twice that runs beside it."""

    def loop(group: Group, products: int) -> None:
        compute()  # or each transfer would find the threads of the last still awake
        wait = exchange(group, x.zero_(), behind_s is not None)
        for _ in range(products):
            compute()
        for part in wait():
            part.sum()

    products = math.ceil(2 * behind_s / _seconds(rank, compute, 2)) if behind_s else 0
    busy, idle = (partial(loop, one, products) for one in (group, _Silent(Traffic(), group.process_group)))
    count = min(iterations, math.ceil(_BATCH_S / _seconds(rank, busy, 3)))
    return lambda: _seconds(rank, busy, count) - _seconds(rank, idle, count)


def _crowding(rank: Rank) -> dict[str, Callable[[], float]]:
    """Times the yardstick on the slowest rank while all compute, and on the first rank alone."""
    compute = calibration_work(rank.device)
    once = _seconds(rank, compute, 8)
    count = math.ceil(3 * _BATCH_S / once)
    # The others sleep: in a collective, gloo's threads would compete with the first.
    own, calls = (compute, count) if rank.index == 0 else (partial(time.sleep, once * count), 1)
    return {
        "together": partial(_seconds, rank, compute, count),
        "alone": lambda: rank.gather(_own_seconds(rank, own, calls))[0],
    }


def _seconds(rank: Rank, call: Callable[[], None], count: int) -> float:
    """The seconds of one call, on the slowest rank."""
    return max(rank.gather(_own_seconds(rank, call, count)))


def _own_seconds(rank: Rank, call: Callable[[], None], count: int) -> float:
    def calls() -> None:
        for _ in range(count):
            call()

    return time_once(calls, rank) / count
