"""Declares each column once. The CSV, the DataFrame, the screen and the table in docs/results.md follow this.

A sweep's own keys are settings and need no declaration, nor do the figures that only one workload reports.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, get_args

from msgspec import Meta

from results import units

Cell = str | int | float | bool | None
Row = dict[str, Cell]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]  # which also rules out NaN
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

DTYPES = {str: "string", bool: "boolean", int: "Int64", float: "float64"}


class Role(StrEnum):
    SETTING = "setting"  # what was asked for
    RESULT = "result"  # what came of it
    ORIGIN = "origin"  # where it ran, and where its files are


class Scope(StrEnum):
    """Which tables have a column."""

    LABEL = "label"  # those whose plan gives it, before all other columns
    ALL = "all"
    FORECAST = "forecast"
    SOME = "some"  # those in which a row has it


@dataclass(frozen=True)
class Column:
    name: str
    type: Any  # of a cell that is not empty. It may be annotated with a range
    meaning: str = ""
    role: Role = Role.RESULT
    scope: Scope = Scope.ALL
    heading: str = ""  # in a table on the screen
    title: str = ""  # over a chart
    show: Callable[[Cell], str] = units.rate
    open: bool = False  # whether a workload may fill it. Under any other name, its figure gets a prefix
    forecasts: str = ""  # the measured column that it stands for when rows are ranked

    @cached_property
    def dtype(self) -> str:
        return DTYPES[(get_args(self.type) or [self.type])[0]]


def _label(name: str, type: Any, meaning: str, role: Role = Role.SETTING, heading: str = "") -> Column:
    return Column(name, type, meaning, role, Scope.LABEL, heading)


def _forecast(name: str, type: Any, meaning: str, **more: Any) -> Column:
    return Column(f"forecast_{name}", type, meaning, scope=Scope.FORECAST, **more)


def _forecast_of(measured: Column, meaning: str) -> Column:
    heading, title = measured.heading, measured.title and f"Forecast {measured.title.lower()}"
    looks = {"heading": heading, "title": title, "show": measured.show}
    return _forecast(measured.name, measured.type, meaning, forecasts=measured.name, **looks)


def _reported(name: str, type: Any, meaning: str, **more: Any) -> Column:
    return Column(name, type, meaning, scope=Scope.SOME, open=True, **more)


LATENCY = Column(
    "latency_s",
    Seconds,
    "The median over the repeats",
    heading="latency",
    title="Latency",
    show=units.seconds,
)
LOW = Column(
    "latency_low_s", Seconds, "The low end of the median's [interval](#the-interval)", heading="interval"
)
HIGH = Column("latency_high_s", Seconds, "The high end of that interval")
SPEEDUP = Column(
    "speedup",
    float,
    "The baseline's latency over this one. Empty if either row is `shared`, emulated or not `ok`, or they "
    "[cannot be compared](#what-is-compared)",
    heading="speedup",
    show=units.ratio,
)
MEMORY = Column(
    "peak_memory_bytes",
    Count,
    "The largest peak over ranks, during the timed runs. On a GPU it is what torch allocated. On a CPU it "
    "is the resident set less mapped files, of which about 0.3 GB is Python and its imports",
    heading="peak memory",
    title="Peak memory per rank",
    show=units.size,
)
SENT = Column(
    "sent_bytes",
    Count,
    "The most that a rank sent in one run",
    heading="sent",
    title="Bytes sent in a run",
    show=units.size,
)
COMMUNICATION = _reported(
    "comm_share",
    float,
    "Under `profile=true`, the share of that run [spent waiting for transfers](report.md#profiling)",
    heading="comm",
    title="Communication share",
    show=units.percent,
)

_LABELS = [
    _label("point", str, "The row's name, and its folder under `points/`", Role.ORIGIN),
    _label("workload", str, "The workload's name"),
    _label("model", str, "The model's name"),
    _label("parallel", str, "The axes in use, such as `ulysses+ring`, or `single` for one rank"),
    _label(
        "n_gpus", int, "The number of ranks. A column for each axis follows, with its degree", heading="ranks"
    ),
    _label("merged_from", str, "In a [merged](running.md#merging) folder, the row's source", Role.ORIGIN),
]
_MEASURED = [
    Column(
        "status",
        str,
        "`ok`, `skipped`, `oom`, `timeout`, `failed`, `wrong`, `cancelled`, `pending` or `running`",
    ),
    Column("reason", str, "One line that names the cause or a warning, and the rank where there is one"),
    LATENCY,
    LOW,
    HIGH,
    Column("repeats", int, "The number of timed runs"),
    Column("noisy", bool, "Whether the interval is wider than 10% of the latency"),
    Column("straggler_rank", int, "The rank that trailed the others by over 10% in every repeat"),
    SPEEDUP,
    Column("efficiency", float, "The speedup over `n_gpus`", heading="efficiency", show=units.percent),
    MEMORY,
    SENT,
    Column("weight_bytes", Count, "The most weights that a rank held"),
    Column("exact", bool, "Whether it uses no lossy method, so that it should give what its reference does"),
    Column("checked", bool, "Whether its output was [checked](#the-output-check)"),
    Column(
        "rel_error", float, "The output's relative error in that check", heading="error", show=units.error
    ),
    Column("baseline_psnr_db", float, "The mean over all its pictures, against its baseline's"),
    Column("quality_note", str, "Why its figures of quality mean nothing, as on random weights"),
    Column("output", str, "The path of its saved tensors, within the sweep folder", Role.ORIGIN),
    Column("device", str, "The name of its GPU or CPU", Role.ORIGIN),
    Column("shared", bool, "Whether its ranks outnumbered the devices", Role.ORIGIN),
    Column("weights", str, "`random`, or the name of its weights", Role.SETTING),
    Column("baseline", str, "The one-rank point with the same settings", Role.ORIGIN),
    Column("setup_s", Seconds, "The time spent loading"),
    Column("warmup_s", Seconds, "The time spent in the warm-up runs, which compile"),
]
_FORECAST = [
    _forecast_of(LATENCY, "The forecast: `forecast_compute_s` + `forecast_comm_s`"),
    _forecast(
        "compute_s", Seconds, "The run's length if transfers were free", heading="compute", show=units.seconds
    ),
    _forecast("comm_s", float, "What transfers add, after overlap", heading="comm", show=units.seconds),
    _forecast(
        "bubble_s",
        Seconds,
        "The part of the computing in which even the busiest stage of a pipeline idles",
        heading="bubble",
        show=units.seconds,
    ),
    _forecast_of(SPEEDUP, "The speedup over the one-rank forecast"),
    _forecast_of(MEMORY, "The forecast of `peak_memory_bytes`"),
    _forecast_of(SENT, "The forecast of `sent_bytes`"),
    _forecast("card_bytes", Count, "The memory of the GPU that it must fit", role=Role.SETTING),
    _forecast(
        "fits", bool, "Whether the peak and the headroom fit that. Empty for an `oom` on a smaller device"
    ),
    _forecast("link", str, "The link, and the network if there are several nodes", role=Role.SETTING),
    _forecast("nodes", Count, "How many nodes the ranks fill", role=Role.SETTING),
    _forecast("roles", Count, "How many distinct ranks were traced"),
    _forecast_of(LOW, "The [best case](forecast.md#the-range)"),
    _forecast_of(HIGH, "The worst case"),
    _forecast("wait_s", Seconds, "The part of `forecast_comm_s` spent waiting for the slowest rank"),
    _forecast(
        "traffic",
        str,
        "How most bytes travel: `blocking`, `overlapped` or `pipeline`. Empty for CFG and data splits alone",
    ),
    _forecast("overhead_bytes", Count, "The CUDA context and NCCL's buffers. Empty on a CPU"),
    _forecast("headroom_bytes", Count, "All that is kept free beside the peak"),
    _forecast("blocks_run", float, "Under a step cache, the forecast of `blocks_run`"),
    _forecast("learned", str, "What it [learned](forecast.md#learning-from-a-real-sweep) from a real sweep"),
    _forecast("given", bool, "Whether it learned from a real run of this very point"),
    _forecast("corrected", bool, "False if it lacks the correction that other points have"),
]
_MACHINE = [
    Column("checked_against", str, "The point whose output it was checked against", Role.ORIGIN, open=True),
    Column(
        "device_memory_bytes",
        Count,
        "The most that was in use on a rank's GPU after the timed runs: torch's cache, the CUDA context, "
        "NCCL's buffers and any other process",
        open=True,
    ),
    Column(
        "transport",
        str,
        "`gloo`, or what NCCL chose, such as `P2P`, `SHM`, `NET/IB` or `NET/Socket`, joined by `+`. It is "
        "read from the logs, so it is empty if you set `NCCL_DEBUG_FILE`, or `+env.NCCL_DEBUG` below `INFO`",
        Role.ORIGIN,
        open=True,
    ),
    Column("bus_ids", str, "The PCI address of each rank's GPU, in order", Role.ORIGIN, open=True),
    Column(
        "mixed_code",
        bool,
        "True if its code changed while it ran, or differed by rank",
        Role.ORIGIN,
        open=True,
    ),
    Column(
        "neighbours",
        bool,
        "Whether [another job of its sweep](running.md#sharing-one-machine) ran meanwhile",
        Role.ORIGIN,
        open=True,
    ),
    Column(
        "strangers",
        bool,
        "Whether [another process](running.md#other-processes) used its GPUs",
        Role.ORIGIN,
        open=True,
    ),
    Column(
        "rank_threads", int, "The CPU threads of each rank, or a program's `OMP_NUM_THREADS`", Role.ORIGIN
    ),
]
_AGAINST_REFERENCE = [
    Column(
        "reference",
        str,
        "The [point](choosing.md#the-reference) that its quality is priced against",
        Role.ORIGIN,
    ),
    Column(
        "lossy_methods",
        str,
        "The keys in which it gives up quality, and `parallel` for a lossy layout. Empty for an exact row",
        Role.SETTING,
    ),
    Column(
        "reference_error",
        float,
        "The output's relative error against that",
        heading="ref. error",
        show=units.error,
    ),
    Column("reference_speedup", float, "The speedup over that", heading="ref. speedup", show=units.ratio),
    Column(
        "reference_psnr_db",
        float,
        "The mean over all prompts, samples and frames. Equal pictures (`inf`) are left out, unless all are",
        heading="PSNR",
        show=units.decibels,
    ),
    Column("worst_psnr_db", float, "The lowest of those", heading="worst", show=units.decibels),
    Column(
        "reference_ssim",
        float,
        "The mean SSIM, as scikit-image computes it by default: 7 × 7 windows, over the three channels",
        heading="SSIM",
    ),
    Column("worst_ssim", float, "The lowest of those"),
    Column("worst_picture", str, "The path of the picture with the lowest PSNR", Role.ORIGIN),
    Column("pictures", int, "How many pictures were compared"),
    Column(
        "gpu_seconds_per_sample",
        float,
        "`n_gpus` × latency ÷ samples. A CPU rank counts as a GPU. Empty for a `shared` row",
    ),
]
_REPORTED = [
    _reported("samples_per_s", float, "The whole batch over `latency_s`"),
    _reported("tflops", float, "TFLOP/s over all ranks, counting the matrix products that one rank needs"),
    _reported(
        "blocks_run",
        float,
        "The share of block calls that ran, below 1 under a [cache](lossy.md). `tflops` counts only those",
        heading="blocks run",
        show=units.percent,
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
        "How far [rounding alone](#a-models-own-rounding) moves that step",
    ),
    _reported("plain_rel_error", float, "On one rank, the error of the tuned path against the plain one"),
    _reported(
        "unrounded_step_rel_error", float, "Under FP8, the error of one step with unrounded activations"
    ),
    _reported("unrounded_output_rel_error", float, "Likewise, of a short generation"),
    _reported("compiled", bool, "Whether the blocks were compiled"),
    _reported("graphed", bool, "Whether they were replayed from a CUDA graph"),
    _reported("image", str, "The path of its first [picture](models.md#decoding)", role=Role.ORIGIN),
    _reported(
        "latency_source", str, "Where a [program's](programs.md#figures) latency was read", role=Role.ORIGIN
    ),
    _reported("objective_low", float, "The low end of the interval of a program's objective"),
    _reported("objective_high", float, "The high end of that interval"),
    _reported("profiled_s", Seconds, "Under `profile=true`, how long the profiled run took"),
    COMMUNICATION,
]

# In the order of a table.
COLUMNS = {
    column.name: column
    for column in (*_LABELS, *_MEASURED, *_FORECAST, *_MACHINE, *_AGAINST_REFERENCE, *_REPORTED)
}


def of_scope(*scopes: Scope) -> list[Column]:
    return [column for column in COLUMNS.values() if column.scope in scopes]


def is_reserved(name: str) -> bool:
    """Whether only shardsweep may fill a column of this name."""
    return name in COLUMNS and not COLUMNS[name].open


def as_markdown() -> str:
    """Return the table of all columns, as the docs have it."""
    lines = [f"| `{c.name}` | {c.dtype} | {c.role} | {c.meaning} |" for c in COLUMNS.values()]
    return "\n".join(["| Column | Type | Role | Meaning |", "|---|---|---|---|", *lines])


if __name__ == "__main__":
    print(as_markdown())
