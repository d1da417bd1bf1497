"""The keys of `launcher=slurm`. docs/slurm.md explains them."""

import math
import re
from dataclasses import field
from typing import Annotated, Any

from launcher.config.command import CommandKeys
from results import units
from workloads.config import PointConfig
from workloads.spec import BadInput, require_at_least, require_choices

GPU_REQUESTS = ("gres", "gpus_per_node", "gpus_per_task", "none")
MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")
AS_GIVEN = ("partition", "account", "qos", "constraint", *MEMORY)

# In Slurm every suffix is binary, and a bare number is MiB.
_SIZES = {letter + end: units.BYTES[f"{letter}ib"] for letter in "kmgt" for end in ("", "b", "ib")}
_SIZES |= {"": units.BYTES["mib"], "p": 1024 * units.BYTES["tib"]}  # a QOS's limit may be shown in P

# Options that `launcher.sbatch` may not hold, and what to use instead.
_TAKEN = {
    **{key.replace("_", "-"): f"use launcher.{key}" for key in (*AS_GIVEN, "time", "exclusive")},
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "use launcher.gpus_per_node"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "use launcher.gpu_request"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "use launcher.cpus_per_rank"),
    **dict.fromkeys(("job-name", "output", "error", "wait", "wrap", "parsable"), "leave it out"),
    "array": "use launcher.max_jobs or launcher.max_array_size",
    "signal": "leave it out: it would kill the ranks, and jobs requeue themselves before the time limit",
    "clusters": "export SLURM_CLUSTERS, which squeue and scancel also read",
}


class SlurmSchema(CommandKeys):
    name: str = "slurm"
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    time: Any = 60  # minutes, or any of sbatch's formats
    mem: str | None = None
    mem_per_cpu: str | None = None
    mem_per_gpu: str | None = None
    cpus_per_rank: int | None = None
    exclusive: Any = False  # or `user`, say
    gpus_per_node: int | None = None  # the most ranks on one node
    whole_nodes: bool = False  # ask for all `gpus_per_node` GPUs of a node, whatever the ranks
    gpu_request: Annotated[str, GPU_REQUESTS] = "gres"
    gpu_type: str | None = None
    setup: list[str] = field(default_factory=list)
    srun_args: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)
    point_s: float = 300  # what packing allows for a point, unless its timeout is less
    max_requeues: int = 5
    connect_timeout: float = 300
    max_jobs: int | None = None
    max_array_size: int | None = None
    in_allocation: bool | None = None
    detach: bool = False

    BACKEND = "launcher.slurm.backend.Slurm"
    SCHEDULING = ("account", "qos", "time", "point_s", "max_requeues", "connect_timeout")
    WHOLE_SWEEP = ("name", "detach", "in_allocation", "max_jobs", "max_array_size")
    QUEUES = True

    @classmethod
    def shares_environment(cls, config: PointConfig[Any]) -> bool:
        site = cls.of(config.launcher)
        return super().shares_environment(config) and not (site.setup or site.srun_args)

    @classmethod
    def wants_gpus(cls, config: PointConfig[Any]) -> bool:
        reserves = cls.of(config.launcher).gpu_request != "none"
        return config.device == "cuda" or (config.device == "auto" and reserves)

    @classmethod
    def validate(cls, config: PointConfig[Any]) -> None:
        site = config.launcher = cls.of(config.launcher)
        counts = (
            "cpus_per_rank",
            "gpus_per_node",
            "max_jobs",
            "max_array_size",
            "point_s",
            "connect_timeout",
        )
        require_at_least(config, 1, *(f"launcher.{key}" for key in counts))
        require_at_least(config, 0, "launcher.max_requeues")
        site.gpu_request = site.gpu_request.replace("-", "_")
        require_choices(site, "launcher.")
        if site.whole_nodes and not site.gpus_per_node:
            raise BadInput("launcher.whole_nodes needs launcher.gpus_per_node, the GPUs that a node has")
        minutes(site.time)
        super().validate(config)
        for key in MEMORY:
            if site[key] is not None and math.isnan(units.parse(site[key], _SIZES)):
                raise BadInput(f"launcher.{key}={site[key]} is not a size, such as 64G")
        if len(given := [f"launcher.{key}" for key in MEMORY if site[key] is not None]) > 1:
            raise BadInput(f"{' and '.join(given)} exclude each other; set all but one to null")

        site.sbatch = {str(key).lstrip("-").replace("_", "-"): v for key, v in site.sbatch.items()}
        for option in site.sbatch:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", option):
                raise BadInput(f"launcher.sbatch has {option!r}, which is not the long name of an option")
            if taken := sorted(name for name in _TAKEN if name.startswith(option)):  # sbatch takes prefixes
                raise BadInput(f"launcher.sbatch.{option} is shardsweep's to set; {_TAKEN[taken[0]]}")
        if re.search(r"(^|,)(gres[:/])?gpu([:,]|$)", gres := str(site.sbatch.get("gres"))):
            raise BadInput(
                f"launcher.sbatch.gres={gres} asks for GPUs, which shardsweep counts for each job; "
                "name their kind with launcher.gpu_type"
            )
        options = {key: site[key] for key in (*AS_GIVEN, "exclusive", "gpu_type")}
        for key, value in (options | {f"sbatch.{key}": v for key, v in site.sbatch.items()}).items():
            if isinstance(value, list | dict) or not str(value).isprintable():
                raise BadInput(f"launcher.{key}={value!r} must be one plain value on one line")


def mebibytes(size: str) -> int:
    """Read a size as Slurm does. Anything else, such as UNLIMITED, is 0: Slurm's own word for no limit."""
    size_bytes = units.parse(size, _SIZES)
    return 0 if math.isnan(size_bytes) else math.ceil(size_bytes / units.BYTES["mib"])


def sbatch_size(size: str) -> str:
    """Return a size in a form that sbatch takes. It refuses both 1GiB and 1.5G."""
    return size if re.fullmatch(r"\d+[KMGT]?", size, re.I) else f"{mebibytes(size)}M"


def minutes(limit: Any) -> int:
    """A time limit in one of sbatch's formats, rounded up as Slurm rounds it."""
    if found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit)):
        parts = [int(part) for part in found[2].split(":")]
        scales = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        if seconds := int(found[1] or 0) * 86400 + sum(
            n * unit for n, unit in zip(parts, scales, strict=False)
        ):
            return math.ceil(seconds / 60)
    raise BadInput(f"launcher.time={limit} is not a time limit: give minutes, H:MM:SS or D-HH:MM:SS, above 0")
