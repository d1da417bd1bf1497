"""This module runs collectives and counts their bytes. All that a strategy sends goes through a `Group`."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# torch 2.13 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Traffic:
    """Traffic records how many bytes one rank has sent, and which transfers nobody has waited for yet."""

    def __init__(self) -> None:
        self.sent_bytes = 0
        self.in_flight: dict[Transfer[Any], None] = {}

    def drain(self) -> None:
        for transfer in list(self.in_flight):
            transfer.wait()


class Transfer(Generic[T]):
    """A Transfer is a collective that has started. Its result may be read only through `wait`."""

    def __init__(self, traffic: Traffic, work: Any, result: T) -> None:
        self._traffic, self._work, self._result = traffic, work, result
        if work is not None:
            traffic.in_flight[self] = None

    def wait(self) -> T:
        if self._work is not None:
            self._work.wait()
            self._work = None
            del self._traffic.in_flight[self]
        return self._result


class Group:
    """A Group is the ranks along one axis. A group of one rank has no process group and sends nothing.

    With `overlap`, a collective runs beside whatever is computed before its `wait`.
    """

    def __init__(self, traffic: Traffic, process_group: dist.ProcessGroup | None = None) -> None:
        self.traffic = traffic
        self.process_group = process_group
        self.size = process_group.size() if process_group else 1
        self.rank = process_group.rank() if process_group else 0
        self.next = (self.rank + 1) % self.size

    def _start(self, kind: str, to: dict[int, int], result: T, issue: Callable[[], Any]) -> Transfer[T]:
        """Count a transfer's bytes, and start it. `to` holds the bytes that leave for each peer."""
        self.traffic.sent_bytes += sum(to.values())
        return Transfer(self.traffic, issue(), result)

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Transfer[Tensor]:
        """Send `send[i]` rows of `x` to rank i, and stack the `receive[i]` rows that come from each."""
        return self._trade("all_to_all", x, send, receive, overlap=False)

    def _trade(
        self, kind: str, x: Tensor, send: Sequence[int], receive: Sequence[int], overlap: bool
    ) -> Transfer[Tensor]:
        if self.size == 1:
            return Transfer(self.traffic, None, x)
        x = x.contiguous()
        out = x.new_empty(sum(receive), *x.shape[1:])
        row_bytes = x.shape[1:].numel() * x.element_size()
        return self._start(
            kind,
            {peer: rows * row_bytes for peer, rows in enumerate(send) if rows and peer != self.rank},
            out,
            lambda: dist.all_to_all_single(out, x, list(receive), list(send), self.process_group, overlap),
        )

    def shift(self, x: Tensor, rows: int) -> Transfer[Tensor]:
        """Start passing `x` to the next rank, and taking `rows` rows from the previous one.

        An all-to-all with one peer each way has no send/receive order to get wrong.
        """
        send, receive = [0] * self.size, [0] * self.size
        send[self.next] = len(x)
        receive[(self.rank - 1) % self.size] = rows
        return self._trade("shift", x, send, receive, overlap=True)

    def all_gather(
        self, x: Tensor, sizes: Sequence[int], dim: int = 0, overlap: bool = False
    ) -> Transfer[list[Tensor]]:
        """Gather every rank's `x`, where rank i's is `sizes[i]` long in `dim`."""
        if self.size == 1:
            return Transfer(self.traffic, None, [x])
        # gloo gathers equal sizes only, so shorter parts travel with padding that nobody reads.
        out = x.new_empty(self.size, *x.shape[:dim], max(sizes), *x.shape[dim + 1 :])
        parts = [out[rank].narrow(dim, 0, size) for rank, size in enumerate(sizes)]
        parts[self.rank].copy_(x)  # in place, so a gather left in flight holds no second copy
        return self._fill_in(out, parts, overlap)

    def gather_whole(self, share: Tensor) -> Transfer[Tensor]:
        """Start gathering a flat tensor, of which every rank holds an equal `share`."""
        out = share.new_empty(self.size, len(share))
        out[self.rank].copy_(share)
        return self._fill_in(out, out.view(-1), overlap=True)

    def _fill_in(self, out: Tensor, result: T, overlap: bool) -> Transfer[T]:
        """Gather in place: `out[i]` is rank i's. `result` is made of views of it."""
        local = out[self.rank].view(-1)
        return self._start(
            "all_gather",
            {self.next: (self.size - 1) * local.nbytes},
            result,
            lambda: _all_gather(out.view(-1), local, self.process_group, overlap),
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum every rank's `x` in place. The bytes are counted as a ring all-reduce sends them."""
        if self.size == 1:
            return x
        to = {self.next: 2 * (self.size - 1) * x.nbytes // self.size}
        return self._start("all_reduce", to, x, lambda: dist.all_reduce(x, group=self.process_group)).wait()

    def send(self, x: Tensor, to: int) -> Transfer[Tensor]:
        return self._start(
            "send", {to: x.nbytes}, x, lambda: dist.isend(x, group=self.process_group, group_dst=to)
        )

    def receive(self, into: Tensor, source: int) -> Transfer[Tensor]:
        return self._start(
            "receive", {}, into, lambda: dist.irecv(into, group=self.process_group, group_src=source)
        )
