"""This module defines the `Workload` class, and what the rank loop gives to a workload."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.mesh import Mesh
from results.store.records import Cell
from workloads.config import PointConfig, Section
from workloads.memory import release

T = TypeVar("T")
Keys = TypeVar("Keys", bound=Section)


class Unavailable(Exception):
    """A rank raises Unavailable if this machine cannot run the point. The row is then `skipped`."""


class Wrong(Exception):
    """A workload raises Wrong if its output fails a check that needs no baseline. The row is then `wrong`."""


@dataclass(frozen=True)
class Reading:
    """`Workload.run` returns a Reading if another process did the work, which this rank cannot measure."""

    latency_s: float
    peak_memory_bytes: int | None = None


class Shelf:
    """A Shelf is a rank's cache between points. It holds at most one object of each kind."""

    def __init__(self) -> None:
        self._things: dict[str, tuple[Hashable, Any]] = {}

    def get(self, kind: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return the cached object of this kind, and call `make` first if its key has changed.

        `key` must hold everything that `make` depends on, and points must not modify the object.
        """
        self.drop_unless(kind, key)
        if kind not in self._things:
            self._things[kind] = key, make()
        return self._things[kind][1]

    def drop_unless(self, kind: str, key: Hashable) -> None:
        """Free the cached object of this kind, unless it has this key."""
        if kind in self._things and self._things[kind][0] != key:
            del self._things[kind]
            release()


@dataclass(frozen=True)
class Rank:
    """A Rank tells a workload where it runs: its index, its device and its groups of peers."""

    index: int
    world_size: int
    device: torch.device
    dtype: torch.dtype
    mesh: Mesh
    control: dist.ProcessGroup  # all ranks, over gloo: for what is neither timed nor counted
    shelf: Shelf
    directory: Path  # the point's folder, where the workload may write files

    def broadcast(self, thing: Any, source: int = 0) -> Any:
        """Return the object of rank `source` on every rank. Any tensors in it must be on the CPU."""
        box = [thing]
        dist.broadcast_object_list(box, source, self.control, device=torch.device("cpu"))
        return box[0]

    def gather(self, thing: T) -> list[T]:
        """Return the objects of all ranks, in order, on every rank."""
        things: list[Any] = [None] * self.world_size
        dist.all_gather_object(things, thing, self.control)
        return things


class LoneRank(Rank):
    """A LoneRank has no real peers, so whatever is broadcast or gathered is its own value."""

    def broadcast(self, thing: Any, source: int = 0) -> Any:
        return thing

    def gather(self, thing: T) -> list[T]:
        return [thing]


class Workload(ABC, Generic[Keys]):
    """A Workload is what a rank runs for one point.

    Every rank builds it once for each point, and then calls `run` several times. Only `run` is timed.
    """

    TYPED: ClassVar[bool] = False  # whether it is given a `PointConfig`, or plain dicts

    weight_bytes: int | None = None  # of the weights on this rank
    graph_peak_bytes = 0  # the peak while a CUDA graph was captured: the allocator does not see a replay

    def __init__(self, config: PointConfig[Keys], rank: Rank) -> None:
        self.config, self.rank = config, rank

    @abstractmethod
    def run(self) -> Reading | None:
        """Do the work of one repeat."""

    def wants(self, key: str, default: bool) -> bool:
        """Return the value of a switch such as `compile`, or `default` if the plan left it to the rank."""
        return default if self.config[key] is None else bool(self.config[key])

    def sent_bytes(self, counted: int | None) -> int | None:
        """Return the bytes that this rank sent in one run, or None if that is unknown.

        A user's class may communicate outside the counted groups, so its count of 0 means unknown.
        """
        built_in = type(self).__module__.startswith("workloads.")
        return counted if counted or built_in or self.rank.world_size == 1 else None

    def outputs(self) -> dict[str, Tensor]:
        """Return the last run's results. They must be whole, and the same on every rank."""
        return {}

    def plain_outputs(self) -> dict[str, Tensor]:
        """Return some of `outputs`, computed without compiling, CUDA graphs or special kernels.

        A one-rank point has no baseline, so its optimised run is checked against these. This is called before
        any run. Return nothing if the run uses no such optimisation.
        """
        return {}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        """Return extra columns for the row. `latencies` holds each repeat's time on its slowest rank."""
        return {}

    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        """Return this rank's rows for extra tables, by name. The merge writes each table as NAME.csv."""
        return {}

    def saved_tolerances(self) -> dict[str, float]:
        """Return the error that is allowed to each tensor of an output file that another program saved."""
        return {}

    def rounding(self) -> dict[str, float]:
        """Return the relative error that rounding alone causes in each output, if the workload measures it.

        The output check raises an output's tolerance above this error.
        """
        return {}

    def warnings(self) -> list[str]:
        """Return warnings about the measurements, which go into the row's `reason`."""
        return []

    def fingerprints(self) -> dict[str, str]:
        """Return digests, by name, of code that the runs used without importing it, such as a script."""
        return {}

    def report(self) -> str:
        """Return text to print in the terminal when the sweep ends."""
        return ""
