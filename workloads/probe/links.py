"""This module measures latency and bandwidth between ranks, with the collectives that the layouts use.

Each collective is timed back to back, and then between bursts of computation, as in a real model. There it
is slower: threads have gone to sleep, caches are cold, and a background transfer takes cores from the
computation.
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

# An exchange starts a transfer, in the background if asked to, and returns a function that waits for it.
Exchange = Callable[[Group, Tensor, bool], Callable[[], list[Tensor]]]

_BATCH_S = 0.03  # the target duration of a batch of timed calls
_LARGE_BYTES = [1 << 26, 1 << 28]  # NVLink reaches its full rate only at these sizes
_LARGE_ITERATIONS = 3
_BATCHES = 8  # with fewer, the median's confidence interval would include the slowest and fastest batch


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

    Rank i pairs with rank i + size / 2, so that on several nodes the message crosses the network. If the
    number of ranks is odd, the last rank does nothing.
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
    """Time each collective at each message size, and return the findings. Every rank must call this.

    A size is that of the whole tensor, rounded up so that each rank has an equal share. `for_forecast` also
    times subgroups that run side by side as in a hybrid layout, how much ranks slow each other down, and
    large messages on GPUs.
    """
    calls = dict.fromkeys(sizes, iterations)
    if for_forecast and rank.device.type == "cuda":
        calls |= {size: min(iterations, _LARGE_ITERATIONS) for size in _LARGE_BYTES if size not in calls}
    world = rank.world_size
    unit = 4 * world  # the bytes of one float32 for each rank
    powers_of_two = [2**power for power in range(1, world.bit_length())]
    subgroup_sizes = [size for size in powers_of_two if size < world and world % size == 0]
    subgroups = [dist.new_subgroups(size)[0] for size in subgroup_sizes] if for_forecast else []
    compute = filler(rank.device, world)
    message = cache(partial(_message, rank))
    trials: list[_Trial] = []

    def begin(row: Finding, group: Group, exchange: Exchange, size: int, iterations: int) -> Finding:
        seconds, sent = _back_to_back(rank, group, exchange, message(size), iterations)
        added = partial(_added, rank, group, exchange, message(size), compute, iterations)
        ways = 2 if exchange is _there_and_back else 1
        new_trials = [_Trial(row, "blocking", added(None), ways)]
        if exchange in _OVERLAPPED:
            new_trials.append(_Trial(row, "overlapped", added(seconds)))
        trials.extend(new_trials)
        return {"latency_s": seconds / ways, "bytes_per_s": sent / seconds * ways}

    rows = []
    for group in (rank.mesh.data, *(Group(rank.mesh.traffic, subgroup) for subgroup in subgroups)):
        for name, exchange in _EXCHANGES.items():
            if exchange is _there_and_back and group.size < world:
                continue  # it is between pairs already
            for asked, count in calls.items():
                size = asked + -asked % unit
                row = Finding()
                rows.append(row)
                run = partial(begin, row, group, exchange, size, count)
                row |= attempt("links", name, run, message_bytes=size, group_ranks=group.size)
    if for_forecast:
        row = finding("crowding", "computing")
        rows.append(row)
        trials += [_Trial(row, name, batch) for name, batch in _crowding(rank).items()]

    # The trials take turns, so that a slow period on the machine spoils only one batch of each.
    for _ in range(_BATCHES):
        for trial in trials:
            trial.seconds.append(max(trial.batch(), 0.0) / trial.ways)
    for trial in trials:
        trial.fill_in()
    for subgroup in subgroups:
        dist.destroy_process_group(subgroup)
    return rows


@dataclass
class _Trial:
    """A trial times one figure of a row in several batches, and stores their median and its interval."""

    row: Finding
    name: str
    batch: Callable[[], float]
    ways: int = 1
    seconds: list[float] = field(default_factory=list)

    def fill_in(self) -> None:
        self.row[f"{self.name}_s"] = statistics.median(self.seconds)
        self.row[f"{self.name}_low_s"], self.row[f"{self.name}_high_s"] = median_interval(self.seconds)


def _message(rank: Rank, size: int) -> Tensor:
    """Allocate a message of `size` bytes. If any rank cannot, raise `RuntimeError` on every rank."""
    problem = None
    try:
        x = torch.zeros(size // 4, device=rank.device)
        torch.empty_like(x)  # there must be room for the result too
    except RuntimeError as error:
        problem = f"rank {rank.index}: {error}"
    # A rank that gave up alone would leave the others waiting for it.
    problems = [text for text in rank.gather(problem) if text]
    if problems:
        raise RuntimeError(problems[0])
    return x


def _back_to_back(
    rank: Rank, group: Group, exchange: Exchange, x: Tensor, iterations: int
) -> tuple[float, float]:
    """Return the seconds that an exchange takes, and the most bytes that any rank sends in it."""

    def alone() -> None:
        exchange(group, x, False)()

    _seconds(rank, alone, 2)  # a warm-up, since the first call opens the connections
    before = group.traffic.sent_bytes
    seconds = _seconds(rank, alone, iterations)
    return seconds, max(rank.gather(group.traffic.sent_bytes - before)) / iterations


class _Silent(Group):
    """This group prepares each transfer but never starts it. A forecast's trace already times that part."""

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
    """Return a function that measures how many seconds the exchange adds to a loop of computation.

    If `behind_s` is given, the exchange runs in the background of twice that many seconds of computation.
    """

    def loop(group: Group, products: int) -> None:
        compute()  # or each transfer would find the threads of the last still awake
        wait = exchange(group, x.zero_(), behind_s is not None)
        for _ in range(products):
            compute()
        for part in wait():
            part.sum()

    products = math.ceil(2 * behind_s / _seconds(rank, compute, 2)) if behind_s else 0
    busy = partial(loop, group, products)
    idle = partial(loop, _Silent(Traffic(), group.process_group), products)
    count = min(iterations, math.ceil(_BATCH_S / _seconds(rank, busy, 3)))
    return lambda: _seconds(rank, busy, count) - _seconds(rank, idle, count)


def _crowding(rank: Rank) -> dict[str, Callable[[], float]]:
    """Return functions that time the calibration work with all ranks computing, and with only rank 0."""
    compute = calibration_work(rank.device)
    once = _seconds(rank, compute, 8)
    count = math.ceil(3 * _BATCH_S / once)
    # The other ranks sleep. If they waited in a collective, gloo's threads would compete with rank 0.
    solo_call = compute if rank.index == 0 else partial(time.sleep, once * count)
    solo_count = count if rank.index == 0 else 1
    return {
        "together": partial(_seconds, rank, compute, count),
        "alone": lambda: rank.gather(_local_seconds(rank, solo_call, solo_count))[0],
    }


def _seconds(rank: Rank, call: Callable[[], None], count: int) -> float:
    """Return the mean seconds that a call takes on the slowest rank."""
    return max(rank.gather(_local_seconds(rank, call, count)))


def _local_seconds(rank: Rank, call: Callable[[], None], count: int) -> float:
    def calls() -> None:
        for _ in range(count):
            call()

    return time_once(calls, rank) / count
