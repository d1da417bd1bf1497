"""This module declares each column once. The CSV files, the DataFrame, the screen and the docs follow it.

Config keys are settings and need no declaration. Neither do the figures that only one workload reports.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Annotated, Any, get_args

from msgspec import Meta

from results import units

Cell = str | int | float | bool | None
Row = dict[str, Cell]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]  # the range also rules out NaN
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

DTYPES = {str: "string", bool: "boolean", int: "Int64", float: "float64", datetime: "datetime64[us, UTC]"}
TAG_PREFIX = "tags."


class Role(StrEnum):
    """A Role says whether a column holds what was asked for, what was measured, or where a row came from."""

    SETTING = "setting"
    RESULT = "result"
    ORIGIN = "origin"


class Scope(StrEnum):
    """A Scope says which sweeps have a column in results.csv."""

    LABEL = "label"  # sweeps whose plan labels its points with it; these columns come first
    ALL = "all"
    FORECAST = "forecast"
    SOME = "some"  # sweeps in which at least one row has it


class Summary(Enum):
    """A Summary says when summary.csv has a column. It never has one that is empty in every row."""

    NEVER = auto()
    ALWAYS = auto()
    IF_VARIED = auto()  # if it differs between rows
    IF_LOSSY = auto()  # if any row is lossy
    IF_ROOM = auto()  # if the file is still under its limit of columns


@dataclass(frozen=True)
class Column:
    """A Column declares the name, the type, the role and the meaning of one column, and how to show it."""

    name: str
    type: Any  # the type of a cell that is not empty, which may be annotated with a range
    meaning: str = ""
    role: Role = Role.RESULT
    scope: Scope = Scope.ALL
    heading: str = ""  # in a table on the screen
    title: str = ""  # over a chart
    show: Callable[[Cell], str] = units.rate
    open: bool = False  # whether a workload may fill it; if not, its figure of this name gets a prefix
    forecasts: str = ""  # the measured column that this one stands for when rows are ranked
    summary: Summary = Summary.NEVER
    lossy_key: str = ""  # the lossy key that it describes; it is shown only for rows that use that key

    @cached_property
    def dtype(self) -> str:
        annotations = get_args(self.type)
        return DTYPES[annotations[0] if annotations else self.type]


def _label(name: str, type: Any, meaning: str, role: Role = Role.SETTING, **more: Any) -> Column:
    return Column(name, type, meaning, role, Scope.LABEL, **more)


def _origin(name: str, type: Any, meaning: str, **more: Any) -> Column:
    return Column(name, type, meaning, Role.ORIGIN, **more)


def _forecast(name: str, type: Any, meaning: str, **more: Any) -> Column:
    return Column(f"forecast_{name}", type, meaning, scope=Scope.FORECAST, **more)


def _forecast_of(measured: Column, meaning: str) -> Column:
    """Declare the column that holds the forecast of a measured column, and is shown like it."""
    return _forecast(
        measured.name,
        measured.type,
        meaning,
        forecasts=measured.name,
        heading=measured.heading,
        title=f"Forecast {measured.title.lower()}" if measured.title else "",
        show=measured.show,
        summary=measured.summary,
    )


def _reported(name: str, type: Any, meaning: str, **more: Any) -> Column:
    """Declare a column that workloads fill."""
    return Column(name, type, meaning, scope=Scope.SOME, open=True, **more)


LATENCY = Column(
    "latency_s",
    Seconds,
    "The median time of one run, over the repeats",
    heading="latency",
    title="Latency",
    show=units.seconds,
    summary=Summary.ALWAYS,
)
LOW = Column(
    "latency_low_s", Seconds, "The low end of the median's [interval](#the-interval)", heading="interval"
)
HIGH = Column("latency_high_s", Seconds, "The high end of the median's interval")
SPEEDUP = Column(
    "speedup",
    float,
    "What the ranks gain: the latency of `baseline` over this row's. It leaves out what a cache or FP8 "
    "gains, which `reference_speedup` includes. Empty if either row is `shared`, emulated or not `ok`, or if "
    "they [cannot be compared](#what-is-compared)",
    heading="speedup",
    show=units.ratio,
    summary=Summary.ALWAYS,
)
REFERENCE_SPEEDUP = Column(
    "reference_speedup",
    float,
    "What the ranks and all methods gain together: the latency of `reference` over this row's",
    heading="ref. speedup",
    show=units.ratio,
    summary=Summary.ALWAYS,
)
COST = Column(
    "gpu_seconds_per_sample",
    float,
    "The cost: `n_gpus` × latency ÷ samples. A CPU rank counts as a GPU. Empty if `shared` or emulated",
    summary=Summary.ALWAYS,
)
MEMORY = Column(
    "peak_memory_bytes",
    Count,
    "The largest peak of any one rank, during the timed runs. On a GPU it is what torch allocated. On a CPU "
    "it is the resident set less mapped files, of which about 0.3 GB is Python and its imports",
    heading="peak memory",
    title="Peak memory per rank",
    show=units.size,
    summary=Summary.ALWAYS,
)
SENT = Column(
    "sent_bytes",
    Count,
    "The most that any one rank sent in one run",
    heading="sent",
    title="Bytes sent in a run",
    show=units.size,
)
COMMUNICATION = _reported(
    "comm_share",
    float,
    "Under `profile=true`, the share of the profiled run [spent waiting for transfers](report.md#profiling)",
    heading="comm",
    title="Communication share",
    show=units.percent,
    summary=Summary.IF_ROOM,
)

_LABELS = [
    _label("point", str, "The row's name, and its folder under `points/`", Role.ORIGIN),
    _label("workload", str, "The workload's name", summary=Summary.IF_VARIED),
    _label("model", str, "The model's name", summary=Summary.IF_VARIED),
    _label(
        "parallel",
        str,
        "The axes in use, such as `ulysses+ring`, or `single` for one rank",
        summary=Summary.IF_VARIED,
    ),
    _label(
        "n_gpus",
        int,
        "The number of ranks. A column for each axis follows, with its degree",
        heading="ranks",
        summary=Summary.IF_VARIED,
    ),
    _label(
        "merged_from",
        str,
        "In a [merged](running.md#merging) folder, the folder that the row came from",
        Role.ORIGIN,
        summary=Summary.IF_VARIED,
    ),
]
_MEASURED = [
    Column(
        "status",
        str,
        "`ok`, `skipped`, `oom`, `timeout`, `failed`, `wrong`, `cancelled`, `pending` or `running`",
        summary=Summary.ALWAYS,
    ),
    Column(
        "reason",
        str,
        "Why the row is not `ok`, with the rank at fault. For an `ok` row, why a figure is missing",
        summary=Summary.ALWAYS,
    ),
    Column(
        "warnings",
        str,
        "Why its figures may mislead, such as `shared devices`, `noisy` or `random weights`, joined by `; `",
        summary=Summary.ALWAYS,
    ),
    LATENCY,
    LOW,
    HIGH,
    Column("repeats", int, "The number of timed runs"),
    Column("noisy", bool, "Whether the interval is wider than 10% of the latency"),
    Column("straggler_rank", int, "The rank that trailed the others by over 10% in every repeat, if one did"),
    SPEEDUP,
    REFERENCE_SPEEDUP,
    Column("efficiency", float, "`speedup` ÷ `n_gpus`", heading="efficiency", show=units.percent),
    COST,
    MEMORY,
    SENT,
    Column("weight_bytes", Count, "The most weights that any one rank held"),
    Column("setup_s", Seconds, "The time spent loading"),
    Column("warmup_s", Seconds, "The time spent in the warm-up runs, which compile"),
    Column(
        "device_memory_bytes",
        Count,
        "The most that was in use on a rank's GPU after the timed runs: torch's cache, the CUDA context, "
        "NCCL's buffers and any other process",
        open=True,
    ),
]
_FORECAST = [
    _forecast_of(LATENCY, "The forecast time of one run: `forecast_compute_s` + `forecast_comm_s`"),
    _forecast(
        "compute_s", Seconds, "The run's length if transfers were free", heading="compute", show=units.seconds
    ),
    _forecast("comm_s", float, "What transfers add, after overlap", heading="comm", show=units.seconds),
    _forecast(
        "bubble_s",
        Seconds,
        "The part of `forecast_compute_s` in which even the busiest stage of a pipeline idles",
        heading="bubble",
        show=units.seconds,
    ),
    _forecast_of(SPEEDUP, "The speedup over the one-rank forecast"),
    _forecast_of(COST, "The forecast of `gpu_seconds_per_sample`"),
    _forecast_of(MEMORY, "The forecast of `peak_memory_bytes`"),
    _forecast_of(SENT, "The forecast of `sent_bytes`"),
    _forecast("card_bytes", Count, "The memory of the GPU that the point must fit", role=Role.SETTING),
    _forecast(
        "fits",
        bool,
        "Whether the peak and the headroom fit the GPU. Empty for an `oom` on a smaller device",
        summary=Summary.ALWAYS,
    ),
    _forecast("link", str, "The link, and the network if there are several nodes", role=Role.SETTING),
    _forecast("nodes", Count, "How many nodes the ranks fill", role=Role.SETTING),
    _forecast("roles", Count, "How many distinct ranks were traced"),
    _forecast_of(LOW, "The latency in the [best case](forecast.md#the-range)"),
    _forecast_of(HIGH, "The latency in the worst case"),
    _forecast("wait_s", Seconds, "The part of `forecast_comm_s` spent waiting for the slowest rank"),
    _forecast(
        "traffic",
        str,
        "How most bytes travel: `blocking`, `overlapped` or `pipeline`. Empty for CFG and data splits alone",
    ),
    _forecast("overhead_bytes", Count, "The CUDA context and NCCL's buffers. Empty on a CPU"),
    _forecast("headroom_bytes", Count, "All the memory that is kept free beside the peak"),
    _forecast("blocks_run", float, "Under a step cache, the forecast of `blocks_run`"),
    _forecast("learned", str, "What it [learned](forecast.md#learning-from-a-real-sweep) from a real sweep"),
    _forecast("given", bool, "Whether it learned from a real run of this very point"),
    _forecast("corrected", bool, "False if it lacks the correction that other points have"),
]
_QUALITY = [
    Column(
        "exact",
        bool,
        "Whether it uses no lossy method, and so gives its reference's output but for rounding. "
        "Empty for a `skipped` or `wrong` row",
        Role.SETTING,
        summary=Summary.IF_LOSSY,
    ),
    Column(
        "lossy_methods",
        str,
        "The keys in which it gives up quality, such as `cache` or `quantize`, and `parallel` for a lossy "
        "layout. Empty for an exact or `skipped` row",
        Role.SETTING,
        summary=Summary.IF_LOSSY,
    ),
    _origin(
        "reference",
        str,
        "The [one-rank point with no lossy method](choosing.md#the-reference) that its quality is measured "
        "against",
    ),
    Column(
        "reference_error",
        float,
        "The output's relative error against the reference's",
        heading="ref. error",
        show=units.error,
        summary=Summary.ALWAYS,
    ),
    Column(
        "reference_psnr_db",
        float,
        "The mean PSNR against the reference, over all prompts, samples and frames. Equal pictures (`inf`) "
        "are left out, unless all are equal",
        heading="PSNR",
        show=units.decibels,
        summary=Summary.IF_ROOM,
    ),
    Column(
        "worst_psnr_db",
        float,
        "The lowest PSNR of any picture against the reference",
        heading="worst",
        show=units.decibels,
        summary=Summary.ALWAYS,
    ),
    Column(
        "reference_ssim",
        float,
        "The mean SSIM against the reference, as scikit-image computes it by default: 7 × 7 windows, over "
        "the three channels",
        heading="SSIM",
    ),
    Column("worst_ssim", float, "The lowest SSIM of any picture against the reference"),
    _origin("worst_picture", str, "The path of the picture with the lowest PSNR"),
    Column("pictures", int, "How many pictures were compared"),
    Column("quality_note", str, "Why its figures of quality mean nothing, as on random weights"),
    Column("weights", str, "`random`, or the name of its weights", Role.SETTING),
]
_CHECK = [
    _origin("baseline", str, "The one-rank point with the same settings, lossy ones included"),
    Column(
        "checked", bool, "Whether its output was [checked](#the-output-check), be the outcome `ok` or `wrong`"
    ),
    _origin("checked_against", str, "The point whose output it was checked against", open=True),
    Column(
        "rel_error",
        float,
        "What the layout alone changes: the output's relative error against `checked_against`. It leaves out "
        "what a cache or FP8 loses, which `reference_error` includes. Empty for a lossy row on one rank",
        heading="error",
        show=units.error,
    ),
    Column("baseline_psnr_db", float, "The mean PSNR against `baseline`. Empty for a lossy row on one rank"),
    _origin("output", str, "The path of its saved tensors, within the sweep folder"),
]
_ORIGIN = [
    _origin("sweep", str, "The name of the sweep's folder. A merged row keeps the name of its source"),
    _origin("started_at", datetime, "When the point started, in UTC"),
    _origin("commit", str, "The git commit of the directory where the command ran, with `-dirty` if edited"),
    _origin("torch_version", str, "The version of torch that its ranks ran"),
    _origin("slurm_job_id", str, "Its Slurm job, such as `12`, or `12_3` in an array"),
    _origin("device", str, "The name of its GPU or CPU", summary=Summary.IF_VARIED),
    _origin("shared", bool, "Whether its ranks outnumbered the devices, so that its time means nothing"),
    _origin(
        "transport",
        str,
        "`gloo`, or what NCCL chose, such as `P2P`, `SHM`, `NET/IB` or `NET/Socket`, joined by `+`. It is "
        "read from the logs, so it is empty if you set `NCCL_DEBUG_FILE`, or `+env.NCCL_DEBUG` below `INFO`",
        open=True,
    ),
    _origin("bus_ids", str, "The PCI address of each rank's GPU, in order", open=True),
    _origin("mixed_code", bool, "True if its code changed while it ran, or differed by rank", open=True),
    _origin(
        "neighbours",
        bool,
        "Whether [another job of its sweep](running.md#sharing-one-machine) ran meanwhile",
        open=True,
    ),
    _origin(
        "strangers", bool, "Whether [another process](running.md#other-processes) used its GPUs", open=True
    ),
    _origin("rank_threads", int, "The CPU threads of each rank, or a program's `OMP_NUM_THREADS`"),
    _origin("folder", str, "The path of the sweep folder. Only tables in Python have it", scope=Scope.SOME),
]
_REPORTED = [
    _reported(
        "end_to_end_s",
        Seconds,
        "What a caller waits for: the text encoders, denoising and [decoding](models.md#decoding)",
        heading="end to end",
        show=units.seconds,
        summary=Summary.IF_ROOM,
    ),
    _reported(
        "end_to_end_memory_bytes",
        Count,
        "What a GPU needs for the [whole pipeline](strategies.md#the-whole-pipeline): the text encoders, "
        "denoising and decoding",
    ),
    _reported("text_encoder_s", Seconds, "The time that the text encoders take"),
    _reported("decode_s", Seconds, "The time that the VAE takes to decode the batch"),
    _reported(
        "dino", float, "The mean [DINOv2 similarity](choosing.md#more-measures-of-quality) to the reference"
    ),
    _reported("worst_dino", float, "The lowest DINOv2 similarity of any picture to the reference"),
    _reported("quality_error", str, "Why a measure of `quality` failed"),
    _reported(
        "weights_fingerprint",
        str,
        "Numbers by which a [recipe](deploying.md#from-a-recipe) recognises the transformer's weights",
        role=Role.ORIGIN,
    ),
    _reported("adapter_refusal", str, "Why `parallelize` would refuse the user's adapter", role=Role.ORIGIN),
    _reported("samples_per_s", float, "The size of the whole batch ÷ `latency_s`"),
    _reported("tflops", float, "TFLOP/s over all ranks, counting the matrix products that one rank needs"),
    _reported(
        "blocks_run",
        float,
        "The share of block calls that ran, below 1 under a [cache](lossy.md). `tflops` counts only those",
        heading="blocks run",
        show=units.percent,
        lossy_key="cache",
    ),
    _reported(
        "attention_kept",
        float,
        "The share of self-attention's blocks that [sparsity](lossy.md#sparse-attention) computed, averaged "
        "over the steps. `tflops` counts attention as if it were dense",
        heading="attention kept",
        show=units.percent,
        lossy_key="sparsity",
    ),
    _reported(
        "fp8_emulated", bool, "Whether the device lacks [FP8](lossy.md#fp8), so that the time means nothing"
    ),
    _reported("attention_backend", str, "The attention kernel that ran"),
    _reported(
        "first_step_rel_error",
        float,
        "The relative error after one step, in the [output check](#the-output-check)",
    ),
    _reported(
        "first_step_rounding",
        float,
        "How far [rounding alone](#a-models-own-rounding) moves the output of the first step",
    ),
    _reported("plain_rel_error", float, "On one rank, the error of the tuned path against the plain one"),
    _reported(
        "unrounded_step_rel_error", float, "Under FP8, the error of one step with unrounded activations"
    ),
    _reported(
        "unrounded_output_rel_error",
        float,
        "Under FP8, the error of a short generation with unrounded activations",
    ),
    _reported("compiled", bool, "Whether the blocks were compiled"),
    _reported("graphed", bool, "Whether the blocks were replayed from a CUDA graph"),
    _reported("image", str, "The path of its first [picture](models.md#decoding)", role=Role.ORIGIN),
    _reported(
        "latency_source", str, "Where a [program's](programs.md#figures) latency was read", role=Role.ORIGIN
    ),
    _reported("objective_low", float, "The low end of the interval of a program's objective"),
    _reported("objective_high", float, "The high end of the interval of a program's objective"),
    _reported("profiled_s", Seconds, "Under `profile=true`, how long the profiled run took"),
    COMMUNICATION,
]

# The columns are in the order of results.csv.
COLUMNS = {
    column.name: column
    for column in (*_LABELS, *_MEASURED, *_FORECAST, *_QUALITY, *_CHECK, *_ORIGIN, *_REPORTED)
}


def of_scope(*scopes: Scope) -> list[Column]:
    return [column for column in COLUMNS.values() if column.scope in scopes]


def is_reserved(name: str) -> bool:
    """Return whether only shardsweep, and no workload, may fill a column of this name."""
    return name in COLUMNS and not COLUMNS[name].open


def as_markdown() -> str:
    """Return the table of all columns, as the docs have it."""
    lines = [f"| `{c.name}` | {c.dtype} | {c.role} | {c.meaning} |" for c in COLUMNS.values()]
    return "\n".join(["| Column | Type | Role | Meaning |", "|---|---|---|---|", *lines])
