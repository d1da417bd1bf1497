"""Latency and bandwidth between the ranks, through the collectives that the layouts use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from parallel.comm import Group
from workloads.base import Rank
from workloads.probe.findings import Finding, attempt
from workloads.timer import time_once


def _all_reduce(group: Group, x: Tensor) -> None:
    group.all_reduce(x)


def _all_gather(group: Group, x: Tensor) -> None:
    share = x.chunk(group.size)[group.rank]
    group.all_gather(share, [len(share)] * group.size).wait()


def _all_to_all(group: Group, x: Tensor) -> None:
    shares = [len(x) // group.size] * group.size
    group.all_to_all(x, shares, shares).wait()


def _there_and_back(group: Group, x: Tensor) -> None:
    """Ranks half the world apart pair up: on several nodes, that crosses the network. An odd one waits."""
    half = group.size // 2
    if group.rank < half:
        group.send(x, group.rank + half).wait()
        group.receive(x, group.rank + half).wait()
    elif group.rank < 2 * half:
        group.receive(x, group.rank - half).wait()
        group.send(x, group.rank - half).wait()


Exchange = Callable[[Group, Tensor], None]
_EXCHANGES: dict[str, Exchange] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "send_receive": _there_and_back,
}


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

    def repeat(count: int) -> None:
        for _ in range(count):
            exchange(group, x)

    repeat(2)  # the first connects
    before = group.traffic.sent_bytes
    seconds = max(rank.gather(time_once(partial(repeat, iterations), rank)))
    sent = max(rank.gather(group.traffic.sent_bytes - before))
    one_way = seconds / 2 if exchange is _there_and_back else seconds
    return {"latency_s": one_way / iterations, "bytes_per_s": sent / one_way}
