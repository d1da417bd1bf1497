"""What a sweep folder stores. docs/sweep-folder.md describes the format."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1

Cell = str | int | float | bool | None


@dataclass(frozen=True)
class Point:
    """One row of the table: a piece of work under one layout."""

    id: str
    config: dict[str, Any]  # resolved: all that a rank is told
    labels: dict[str, Cell]  # the columns that say what ran
    skipped: str | None = None  # why it cannot run
    baseline: str | None = None  # the one-rank point of the same work; a baseline names itself
    added: bool = False  # a baseline that was not asked for
    exact: bool = True
    # The saved tensors to compare with the baseline's, and the relative error that each may have (None:
    # reported, not judged). The first is `rel_error`.
    tolerances: dict[str, float | None] = field(default_factory=dict)
    weights: str | None = None

    @property
    def n_gpus(self) -> int:
        return int(self.config["n_gpus"])

    @property
    def forecast(self) -> bool:
        return self.config.get("launcher", {}).get("name") == "forecast"

    @property
    def processes(self) -> int:
        """How many run the point and write a record. One plays every rank of a forecast."""
        return 1 if self.forecast else self.n_gpus


@dataclass(frozen=True)
class Plan:
    points: list[Point]
    swept: list[str]  # the keys, layout aside, that tell the points apart
    command: list[str]
    created: str
    isolate: bool = False
    directory: str = ""  # where the command ran: relative paths and users' own modules start here

    @property
    def forecast(self) -> bool:
        """A sweep has one launcher, so its points are all forecasts or none is."""
        return self.points[0].forecast


@dataclass
class RankRecord:
    """One rank's account of one point. It is written at the start, and again at the end."""

    rank: int
    host: str
    started: float
    status: str = "running"  # then ok, skipped, oom, wrong or failed
    reason: str = ""
    ended: float | None = None
    device: str = ""
    shared: bool = False
    setup_s: float | None = None
    warmup_s: float | None = None
    latencies_s: list[float] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    sent_bytes: int | None = None
    weight_bytes: int | None = None
    finite: bool = True
    disagreement: float = 0.0  # relative distance of this rank's output from rank 0's
    columns: dict[str, Cell] = field(default_factory=dict)  # the workload's own
    tables: dict[str, list[dict[str, Cell]]] = field(default_factory=dict)  # rows for NAME.csv
    report: str = ""  # printed under the table
    environment: dict[str, str] = field(default_factory=dict)
    bus_id: str = ""  # its GPU's PCI address
    transports: list[str] = field(default_factory=list)  # to its peers: gloo, or those that NCCL chose
    device_memory_bytes: int | None = None  # all that was in use on its GPU after the timed runs


@dataclass(frozen=True)
class Ending:
    """The last word on a point whose ranks did not all finish, from whoever watched them."""

    status: str  # skipped, oom, wrong, timeout, failed or cancelled
    reason: str


@dataclass(frozen=True)
class JobRecord:
    """Points that were handed to one runner, or to one sbatch. A point belongs to the last that lists it."""

    name: str  # its folder under jobs/
    kind: str  # local, step (of an allocation) or batch
    tasks: list[list[str]]  # points that share warm ranks; in a batch, one list an array element
    nodes: int = 1
    slurm_name: str = ""
    slurm_id: str = ""  # empty until sbatch has taken it
    cluster: str = ""
    user: str = ""


def one_line(text: str, limit: int = 400) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
