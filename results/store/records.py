"""This module defines the records that a sweep folder stores. docs/sweep-folder.md describes the format."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from results.columns import Cell, Count, Seconds
from results.store.traits import Key, Traits, declared

FORMAT = 1
EMULATED = "emulated"  # the `attention_backend` that gives a lossy method's output, but not its speed
FP8_EMULATED = "fp8_emulated"  # if this column is true, the row's time says nothing about FP8
NO_ROOM = "out of memory"  # in `decode_error`, if the VAE did not fit

if TYPE_CHECKING:
    WorkloadCell = Cell
else:
    WorkloadCell = Any  # a user's workload may have recorded any JSON value

Distance = Annotated[float, Meta(ge=0)]

# A terminal's commands (colours and cursor moves, then titles and links), and any other control character.
_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0e-\x1f\x7f-\x9f]"
)


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    OK = "ok"
    SKIPPED = "skipped"
    OOM = "oom"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __repr__(self) -> str:
        return repr(self.value)


class JobKind(StrEnum):
    LOCAL = "local"
    STEP = "step"  # of the Slurm allocation that the launcher is in
    BATCH = "batch"  # it outlives the launcher


@dataclass(frozen=True)
class Point:
    """A Point is one task under one layout. It becomes one row of the table."""

    id: Annotated[str, Meta(pattern=r"^\w[\w.+-]*\Z", max_length=200)]  # also a folder's name
    config: dict[str, Any]  # the resolved config, which is all that a rank is told
    labels: dict[str, WorkloadCell]  # the columns that say what ran
    skipped: str | None = None  # why it cannot run
    baseline: str | None = None  # the one-rank point with the same settings; a baseline names itself
    added: bool = False  # whether planning added it as a baseline or a reference
    exact: bool = True
    # The saved tensors to compare with the baseline's, and the relative error that each may have (None:
    # reported, not judged). The first is `rel_error`.
    tolerances: dict[str, Distance | None] = field(default_factory=dict)
    weights: str | None = None
    traits: Traits = field(default_factory=Traits)
    reference: str | None = None  # the point that its task is measured against; a reference names itself
    lossy: list[str] = field(default_factory=list)  # the keys of the lossy methods that its reference lacks
    tags: dict[str, str] = field(default_factory=dict)  # the values of `+tags.NAME`, by NAME
    origin: dict[str, str] = field(default_factory=dict)  # after `merge`: its source's sweep and Slurm job

    @property
    def loses_quality(self) -> bool:
        """Return whether the point has a lossy method or a lossy layout."""
        return bool(self.lossy) or not self.exact

    def key(self, name: str) -> Key:
        """Return the declaration of one of the config's keys."""
        return declared(self.traits.keys, name)

    @property
    def launcher(self) -> str:
        return str(self.config["launcher"]["name"])

    @property
    def n_gpus(self) -> int:
        return int(self.config["n_gpus"])

    @property
    def forecast(self) -> bool:
        return not self.traits.measured

    @property
    def processes(self) -> int:
        """Return how many processes run the point and write a record. A forecast has only one."""
        return self.n_gpus if self.traits.measured else 1


@dataclass(frozen=True)
class Plan:
    """A Plan lists the points of a sweep, and the commands that asked for them."""

    points: Annotated[list[Point], Meta(min_length=1)]
    swept: list[str]  # the keys, layout aside, that tell the points apart
    command: list[str]
    created: str
    isolate: bool = False
    directory: str = ""  # where the command ran: relative paths and users' own modules start here
    secrets: list[str] | None = None  # the variables behind its placeholders; None until secrets are hidden
    later_commands: list[list[str]] = field(default_factory=list)  # commands that appended or were merged in
    merged_keys: list[str] = field(default_factory=list)  # the swept keys that only `merge` found to differ

    @property
    def swept_by_user(self) -> set[str]:
        return set(self.swept).difference(self.merged_keys)

    @property
    def commands(self) -> list[list[str]]:
        return [self.command, *self.later_commands]

    @property
    def forecast(self) -> bool:
        """Return whether the sweep is a forecast. Either all of its points are forecasts or none is."""
        return self.points[0].forecast


@dataclass
class RankRecord:
    """A RankRecord is what one rank reports about one point. It is written at the start and at the end."""

    rank: int
    host: str
    started: Seconds
    status: Status = Status.RUNNING  # then ok, skipped, oom, wrong or failed
    reason: str = ""
    ended: Seconds | None = None
    device: str = ""
    shared: bool = False
    setup_s: Seconds | None = None
    warmup_s: Seconds | None = None
    latencies_s: list[Seconds] = field(default_factory=list)
    peak_memory_bytes: Count | None = None
    sent_bytes: Count | None = None
    weight_bytes: Count | None = None
    finite: bool = True
    disagreement: Distance = 0.0  # relative distance of this rank's output from rank 0's
    columns: dict[str, WorkloadCell] = field(default_factory=dict)  # the columns that the workload adds
    tables: dict[str, list[dict[str, WorkloadCell]]] = field(default_factory=dict)  # rows for NAME.csv
    report: str = ""  # printed under the table
    environment: dict[str, str] = field(default_factory=dict)
    bus_id: str = ""  # its GPU's PCI address
    transports: list[str] = field(default_factory=list)  # how it reached its peers: gloo, or NCCL's choices
    device_memory_bytes: Count | None = None  # all that was in use on its GPU after the timed runs
    code: dict[str, str] = field(default_factory=dict)  # digests of the sources that it ran, by name
    # The tolerances of the tensors that a user's program saved, which the plan cannot know.
    tolerances: dict[str, Distance | None] = field(default_factory=dict)
    neighbours: bool | None = None  # whether other jobs of its sweep ran beside it
    strangers: bool | None = None  # whether another process computed on its GPU; None if nobody could tell
    conditions: dict[str, str] = field(default_factory=dict)  # what else bears on its time, such as threads
    # How far rounding alone moves each saved tensor.
    rounding: dict[str, Distance] = field(default_factory=dict)
    commit: str = ""  # of the sweep's working directory when the job started
    slurm_job_id: str = ""


@dataclass(frozen=True)
class Ending:
    """An Ending says why a point's ranks did not all finish. The process that watched them writes it."""

    status: Status  # skipped, oom, wrong, timeout, failed or cancelled
    reason: str
    lost_node: bool = False  # a node stopped answering, so a requeued job runs the point again


@dataclass(frozen=True)
class JobRecord:
    """A JobRecord lists the points that were given to one runner or to one call of sbatch.

    A point belongs to the last job that lists it.
    """

    name: str  # its folder under jobs/
    kind: JobKind
    tasks: list[list[str]]  # lists of points that share warm ranks; in a batch, one for each array element
    nodes: int = 1
    slurm_name: str = ""
    slurm_id: str = ""  # empty until sbatch has taken it
    cluster: str = ""  # set, with the user, just before sbatch runs; empty if it never did, or refused
    user: str = ""
    # A local job's leased devices, and whether its tasks run at once on parts of them.
    gpus: list[str] = field(default_factory=list)  # as CUDA_VISIBLE_DEVICES names them
    cores: list[int] = field(default_factory=list)
    distances: list[list[int]] = field(default_factory=list)  # between those GPUs
    side_by_side: bool = False
    open: bool = False  # whether its launcher may add points while it runs
    folder: str = ""  # where the sweep folder was, and so where the job writes
    commit: str = ""  # of the working directory when a Slurm job was submitted, for nodes that lack git

    def task_id(self, task: int) -> str:
        """Return the id under which squeue shows one of this job's tasks."""
        return f"{self.slurm_id}_{task}" if len(self.tasks) > 1 else self.slurm_id

    @property
    def unanswered(self) -> bool:
        """Return whether sbatch was called for this job but never returned an id."""
        return bool(self.cluster) and not self.slurm_id


def has_random_weights(weights: str | None) -> bool:
    """Return whether a point's `weights` are randomly initialised, with or without a LoRA on top."""
    return str(weights).partition(" + ")[0] == "random"


def plain_text(text: str) -> str:
    """Return the text without escape sequences and control characters. White space is kept."""
    return _CONTROLS.sub("", text)


def one_line(text: str, limit: int = 400) -> str:
    """Return the text as one plain line, cut to at most `limit` characters."""
    line = " ".join(plain_text(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
