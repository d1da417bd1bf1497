"""This module declares and validates the config keys of `launcher=slurm`."""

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
AS_GIVEN = ("partition", "account", "qos", "constraint", *MEMORY)  # these go to sbatch under the same names
_POSITIVE = ("cpus_per_rank", "gpus_per_node", "max_jobs", "max_array_size", "point_s", "connect_timeout")

# In Slurm every suffix is binary, and a bare number is MiB.
_SIZES = {letter + end: units.BYTES[f"{letter}ib"] for letter in "kmgt" for end in ("", "b", "ib")}
_SIZES |= {"": units.BYTES["mib"], "p": 1024 * units.BYTES["tib"]}  # a QOS's limit may be shown in P

# Options that `launcher.sbatch` may not hold, and what to use instead.
_TAKEN = {
    **{key.replace("_", "-"): f"use launcher.{key}" for key in (*AS_GIVEN, "time", "exclusive")},
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "use launcher.gpus_per_node"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "use launcher.gpu_request"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "use launcher.cpus_per_rank"),
    **dict.fromkeys(("output", "error", "wait", "wrap", "parsable"), "leave it out"),
    "job-name": "use launcher.job_name",
    "array": "use launcher.max_jobs or launcher.max_array_size",
    "signal": "leave it out: it would kill the ranks, and jobs requeue themselves before the time limit",
    "clusters": "export SLURM_CLUSTERS, which squeue and scancel also read",
}


class SlurmSchema(CommandKeys):
    """These are the keys of `launcher=slurm`."""

    name: str = "slurm"
    """Internal: the name of this launcher."""
    partition: str | None = None
    """The partition to submit to. Null takes `SBATCH_PARTITION`, or else the site's default."""
    account: str | None = None
    """The account to charge. Null takes `SBATCH_ACCOUNT`, or else your default."""
    qos: str | None = None
    """The quality of service. Null takes `SBATCH_QOS`, or else your default."""
    constraint: str | None = None
    """The features that the nodes must have, as for `sbatch --constraint`."""
    job_name: str | None = None
    """The start of the jobs' names in `squeue`. Null takes the sweep folder's name."""
    time: Any = 60
    """Each job's time limit, in minutes or in any of sbatch's formats. `30:00` is 30 minutes."""
    mem: str | None = None
    """Host memory for each node, such as `64G`. If no memory key is set, a job asks for what it needs."""
    mem_per_cpu: str | None = None
    """Host memory for each CPU. Set at most one of the three memory keys."""
    mem_per_gpu: str | None = None
    """Host memory for each GPU. Set at most one of the three memory keys."""
    cpus_per_rank: int | None = None
    """The CPUs to ask for each rank. Null takes `threads`, plus one on GPUs."""
    exclusive: Any = False
    """Whether to share no node with other jobs: `true`, or a value of `sbatch --exclusive` such as `user`."""
    gpus_per_node: int | None = None
    """The most ranks on one node. Null puts all of a job's ranks on one node."""
    whole_nodes: bool = False
    """Whether to ask for all `gpus_per_node` GPUs of each node, however few ranks the job has."""
    gpu_request: Annotated[str, GPU_REQUESTS] = "gres"
    """The sbatch option that asks for GPUs. Use `none` if they come with the partition or a whole node."""
    gpu_type: str | None = None
    """The type of GPU to ask for: `h100` turns `gpu:4` into `gpu:h100:4`. Null accepts any type."""
    setup: list[str] = field(default_factory=list)
    """Shell commands to run before srun, such as `module load cuda`. If one fails, the job ends."""
    srun_args: list[str] = field(default_factory=list)
    """More arguments for srun."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """More sbatch options by their long names, as in `+launcher.sbatch.reservation=x`. `true` is a flag."""
    point_s: float = 300
    """The seconds to allow for each point when packing points into jobs, unless its `timeout` is less."""
    max_requeues: int = 5
    """How often a job may start again, whatever the cause."""
    connect_timeout: float = 300
    """The seconds that a node waits for the job's other nodes."""
    max_jobs: int | None = None
    """How many of the submitted jobs may run at once. Null sets no limit."""
    max_array_size: int | None = None
    """The most jobs in one array. Null takes the site's limit, which a dry run assumes to be 1000."""
    in_allocation: bool | None = None
    """Whether to run as steps of the enclosing Slurm job. Null does so only if that job is interactive."""
    detach: bool = False
    """Whether to return as soon as Slurm has the jobs. The last job then completes the CSV files."""

    BACKEND = "launcher.slurm.backend.Slurm"
    SCHEDULING = ("account", "qos", "time", "point_s", "max_requeues", "connect_timeout")
    WHOLE_SWEEP = ("name", "detach", "in_allocation", "max_jobs", "max_array_size", "job_name")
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
        require_at_least(config, 1, *(f"launcher.{key}" for key in _POSITIVE))
        require_at_least(config, 0, "launcher.max_requeues")
        site.gpu_request = site.gpu_request.replace("-", "_")
        require_choices(site, "launcher.")
        if site.whole_nodes and not site.gpus_per_node:
            raise BadInput("launcher.whole_nodes needs launcher.gpus_per_node, the GPUs that a node has")
        minutes(site.time)
        super().validate(config)
        site._check_memory()
        site.sbatch = {str(key).lstrip("-").replace("_", "-"): value for key, value in site.sbatch.items()}
        site._check_sbatch_options()
        site._check_single_lines()

    def _check_memory(self) -> None:
        given = [key for key in MEMORY if self[key] is not None]
        for key in given:
            if math.isnan(units.parse(self[key], _SIZES)):
                raise BadInput(f"launcher.{key}={self[key]} is not a size, such as 64G")
        if len(given) > 1:
            names = " and ".join(f"launcher.{key}" for key in given)
            raise BadInput(f"{names} exclude each other; set all but one to null")

    def _check_sbatch_options(self) -> None:
        for option in self.sbatch:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", option):
                raise BadInput(f"launcher.sbatch has {option!r}, which is not the long name of an option")
            taken = sorted(name for name in _TAKEN if name.startswith(option))  # sbatch accepts prefixes
            if taken:
                raise BadInput(f"launcher.sbatch.{option} is set by shardsweep; {_TAKEN[taken[0]]}")
        gres = str(self.sbatch.get("gres"))
        if re.search(r"(^|,)(gres[:/])?gpu([:,]|$)", gres):
            raise BadInput(
                f"launcher.sbatch.gres={gres} asks for GPUs, which shardsweep counts for each job; "
                "name their kind with launcher.gpu_type"
            )

    def _check_single_lines(self) -> None:
        """Raise `BadInput` for a value that would not fit on one `#SBATCH` line."""
        values = {key: self[key] for key in (*AS_GIVEN, "exclusive", "gpu_type")}
        values |= {f"sbatch.{option}": value for option, value in self.sbatch.items()}
        for key, value in values.items():
            if isinstance(value, list | dict) or not str(value).isprintable():
                raise BadInput(f"launcher.{key}={value!r} must be one plain value on one line")


def mebibytes(size: str) -> int:
    """Return a size in MiB, read as Slurm reads it. Other text, such as UNLIMITED, gives 0: no limit."""
    size_bytes = units.parse(size, _SIZES)
    return 0 if math.isnan(size_bytes) else math.ceil(size_bytes / units.BYTES["mib"])


def sbatch_size(size: str) -> str:
    """Return a size in a form that sbatch takes. It refuses both 1GiB and 1.5G."""
    return size if re.fullmatch(r"\d+[KMGT]?", size, re.I) else f"{mebibytes(size)}M"


def minutes(limit: Any) -> int:
    """Return a time limit in minutes, rounded up as Slurm does. It may have any of sbatch's formats."""
    if found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit)):
        days, clock = found.groups()
        parts = [int(part) for part in clock.split(":")]
        scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86400
        seconds += sum(part * scale for part, scale in zip(parts, scales, strict=False))
        if seconds:
            return math.ceil(seconds / 60)
    raise BadInput(f"launcher.time={limit} is not a time limit: give minutes, H:MM:SS or D-HH:MM:SS, above 0")
