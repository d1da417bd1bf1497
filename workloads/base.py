"""What the rank loop asks of a workload."""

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
    """This machine cannot run the point, which only a rank could find out. The row is `skipped`."""


class Wrong(Exception):
    """The output fails a check of the workload's own, which needs no baseline."""


@dataclass(frozen=True)
class Reading:
    """What `run` returns if another process did the work, where this rank's clock and counters are blind."""

    latency_s: float
    peak_memory_bytes: int | None = None


class Shelf:
    """A rank's cache between points. It holds at most one thing of each kind."""

    def __init__(self) -> None:
        self._things: dict[str, tuple[Hashable, Any]] = {}

    def get(self, kind: str, key: Hashable, make: Callable[[], T]) -> T:
        """The cached thing of this kind, made anew if its key has changed.

        `key` must hold everything that `make` depends on, and points must leave the thing as it is.
        """
        self.drop_unless(kind, key)
        if kind not in self._things:
            self._things[kind] = key, make()
        return self._things[kind][1]

    def drop_unless(self, kind: str, key: Hashable) -> None:
        if kind in self._things and self._things[kind][0] != key:
            del self._things[kind]
            release()


@dataclass(frozen=True)
class Rank:
    """Where a workload runs."""

    index: int
    world_size: int
    device: torch.device
    dtype: torch.dtype
    mesh: Mesh
    control: dist.ProcessGroup  # all ranks, over gloo: for what is neither timed nor counted
    shelf: Shelf
    directory: Path  # the point's folder, for files of the workload's own

    def broadcast(self, thing: Any, source: int = 0) -> Any:
        """Rank `source`'s `thing`, on every rank. Any tensors in it must be on the CPU."""
        box = [thing]
        dist.broadcast_object_list(box, source, self.control, device=torch.device("cpu"))
        return box[0]

    def gather(self, thing: T) -> list[T]:
        """Every rank's `thing`, on every rank."""
        things: list[Any] = [None] * self.world_size
        dist.all_gather_object(things, thing, self.control)
        return things


class Workload(ABC, Generic[Keys]):
    """What a rank runs for one point.

    Built once a point on every rank, untimed. Then `run` is timed, several times.
    """

    TYPED: ClassVar[bool] = False  # whether it is given a `PointConfig`, or plain dicts

    weight_bytes: int | None = None  # of the weights on this rank
    graph_peak_bytes = 0  # the peak while a CUDA graph was captured: the allocator does not see a replay

    def __init__(self, config: PointConfig[Keys], rank: Rank) -> None:
        self.config, self.rank = config, rank

    @abstractmethod
    def run(self) -> Reading | None:
        """One repeat."""

    def wants(self, key: str, default: bool) -> bool:
        """A switch such as `compile`, which the plan may have left for the rank to decide."""
        return default if self.config[key] is None else bool(self.config[key])

    def sent_bytes(self, counted: int | None) -> int | None:
        """A class of the user's own may go round the counted groups, so 0 would prove nothing."""
        built_in = type(self).__module__.startswith("workloads.")
        return counted if counted or built_in or self.rank.world_size == 1 else None

    def outputs(self) -> dict[str, Tensor]:
        """The last run's results, whole and the same on every rank. Untimed."""
        return {}

    def plain_outputs(self) -> dict[str, Tensor]:
        """Some of `outputs`, computed with no compiling, graph or special kernel. Empty if the run has none.

        On one rank there is no baseline, so the tuned path is checked against these. Called before any run.
        """
        return {}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        """Columns of this workload's own, given each repeat's latency on its slowest rank. Untimed."""
        return {}

    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        """This rank's rows for tables of the workload's own. The merge writes each as NAME.csv. Untimed."""
        return {}

    def saved_tolerances(self) -> dict[str, float]:
        """The error allowed to each tensor of an output file that another program saved. Untimed."""
        return {}

    def rounding(self) -> dict[str, float]:
        """Return how far rounding alone moves some of `outputs`, where that is measured. Untimed."""
        return {}

    def warnings(self) -> list[str]:
        """Warnings about its figures, for the row's `reason`. Untimed."""
        return []

    def fingerprints(self) -> dict[str, str]:
        """Digests, by name, of code that its runs used without importing it, such as a script. Untimed."""
        return {}

    def report(self) -> str:
        """Text for the terminal, printed when the sweep ends. Untimed."""
        return ""
