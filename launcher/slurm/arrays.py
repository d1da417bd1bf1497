"""This module splits jobs to fit the time limit, and groups jobs with equal requests into Slurm arrays."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from launcher.planning.jobs import Job
from launcher.slurm import requeue
from launcher.slurm.keys import AS_GIVEN, MEMORY, SlurmSchema, minutes, sbatch_size
from parallel.layout import ranks_per_node
from workloads.registry import config_of

_START_S = 60  # allowed for imports, and for stopping in good order


@dataclass(frozen=True)
class Shape:
    """A Shape holds the nodes, CPUs and GPUs that a job asks for."""

    nodes: int
    ranks_per_node: int
    cpus_per_node: int
    gpus_per_node: int  # more than the ranks under `whole_nodes`
    gpus: dict[str, str]  # the option that asks for them, if any

    @classmethod
    def of(cls, job: Job) -> "Shape":
        """Return the shape with the fewest nodes that can take equal shares of the job's ranks."""
        config = job.config
        site, total = site_of(job), job.n_gpus
        ranks = ranks_per_node(total, site.gpus_per_node or total)
        on_gpus = config.device != "cpu"
        cpus = site.cpus_per_rank or config.threads + on_gpus  # NCCL keeps one more thread busy
        asks = on_gpus and site.gpu_request != "none"
        count = (site.whole_nodes and site.gpus_per_node) or ranks
        gpus = gpu_option(site.gpu_request, site.gpu_type, count) if asks else {}
        return cls(total // ranks, ranks, ranks * cpus, count, gpus)


@dataclass
class Array:
    """An Array holds the jobs that one call of sbatch submits."""

    jobs: list[Job]
    at_once: int  # how many of them may run together
    chain: int | None = None  # arrays of one chain run one after another

    @property
    def site(self) -> SlurmSchema:
        return site_of(self.jobs[0])

    @property
    def shape(self) -> Shape:
        return Shape.of(self.jobs[0])


def gpu_option(way: str, gpu_type: str | None, count: int) -> dict[str, str]:
    """Return the option of sbatch or srun that asks for GPUs, such as {"gres": "gpu:h100:4"}."""
    parts = ["gpu" if way == "gres" else "", gpu_type, str(count)]
    return {way.replace("_", "-"): ":".join(filter(None, parts))}


def step_gpus(job: Job) -> str:
    """Return shell text for srun's GPU option, if srun would otherwise get too few GPUs or too many."""
    site, shape = site_of(job), Shape.of(job)
    ranks = shape.ranks_per_node
    if shape.gpus and shape.gpus_per_node > ranks:
        ((option, value),) = gpu_option(site.gpu_request, site.gpu_type, ranks).items()
        return shlex.quote(f"--{option}={value}")
    if shape.gpus or job.config.device == "cpu":
        return ""
    # A step gets none of the GPUs that came with whole nodes. Only the running job knows if it has any.
    held = "SLURM_GPUS_ON_NODE"
    return f"${{{held}:+--gres=gpu:$(({held} < {ranks} ? {held} : {ranks}))}}"


def site_of(job: Job) -> SlurmSchema:
    """Return the job's `launcher` keys."""
    return SlurmSchema.of(job.config.launcher)


def sbatch_options(job: Job) -> dict[str, Any]:
    """Return a job's sbatch options. Each node gets one task, the runner, which forks the node's ranks."""
    site, shape = site_of(job), Shape.of(job)
    options = {key.replace("_", "-"): site[key] for key in (*AS_GIVEN, "exclusive")}
    options |= {key.replace("_", "-"): sbatch_size(site[key]) for key in MEMORY if site[key] is not None}
    if job.config.device == "cpu":
        del options["mem-per-gpu"]
    options |= {"nodes": shape.nodes, "ntasks-per-node": 1, "cpus-per-task": shape.cpus_per_node}
    options |= {"time": minutes(site.time), **shape.gpus}
    for option, value in site.sbatch.items():
        options[option] = f"{options[option]},{value}" if option in options and value else value
    options |= requeue.option(site)
    return {option: value for option, value in options.items() if value is not None and value is not False}


def pack(jobs: list[Job]) -> list[Job]:
    """Split jobs so that each fits its time limit.

    A point that seems too long for the limit still gets a job, as it may end sooner.
    """
    packed = []
    for job in jobs:
        site = site_of(job)
        left = -1.0  # the seconds left in the last packed job; the first point always starts a new one
        for point in job.points:
            need = min(site.point_s, config_of(point).timeout)
            if need > left:
                packed.append(Job([]))
                left = minutes(site.time) * 60 - _START_S
            packed[-1].points.append(point)
            left -= need
    return packed


def arrange(jobs: list[Job], max_size: int, max_jobs: int | None) -> list[Array]:
    """Group jobs with equal scripts into arrays of at most `max_size`, of which `max_jobs` run at once."""
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        keys = ("setup", "srun_args", "python", "wrapper", "max_requeues")
        script = [sbatch_options(job), step_gpus(job), *(getattr(site_of(job), key) for key in keys)]
        alike.setdefault(json.dumps(script), []).append(job)
    chunks = []
    for group in alike.values():
        chunks += [group[start : start + max_size] for start in range(0, len(group), max_size)]
    if max_jobs is None or max_jobs >= len(jobs):
        return [Array(chunk, len(chunk)) for chunk in chunks]

    # Slurm throttles each array by itself, so the cap is shared out, or arrays queue behind one another.
    if len(chunks) > max_jobs:
        return [Array(chunk, 1, chain=number % max_jobs) for number, chunk in enumerate(chunks)]
    arrays = [Array(chunk, 1) for chunk in chunks]
    for _ in range(max_jobs - len(arrays)):
        slowest = max(arrays, key=lambda array: len(array.jobs) / array.at_once)
        slowest.at_once += 1
    return arrays
