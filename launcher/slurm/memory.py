"""This module makes a job ask for the host memory that it needs, if the site's default is too little."""

import math
from dataclasses import replace

from launcher.planning import host_memory
from launcher.planning.jobs import Job
from launcher.slurm import client, script
from launcher.slurm.arrays import Shape, sbatch_options, site_of
from launcher.slurm.keys import MEMORY, mebibytes
from launcher.slurm.memory_policy import Policy
from results.units import counted
from workloads.spec import Config

_OPTIONS = {key.replace("_", "-"): key for key in MEMORY}


def need_mib(job: Job, ranks_per_node: int) -> int:
    """Return the MiB that one node needs for the job's largest point, or 0 if there is no estimate."""
    return math.ceil(max(host_memory.of_node(point, ranks_per_node) for point in job.points) / 2**20)


def shortage(need: int, who_gives: str, have: int) -> str:
    return f"a node may need {_gib(need)} of host memory, and {who_gives} {_gib(have)}"


def request(jobs: list[Job]) -> tuple[list[Job], list[str]]:
    """Return copies of the jobs with `launcher.mem` set where it is needed, and notes for the user.

    The stored plan does not change, so a resumed sweep looks at the site again.
    """
    policy = Policy()
    decided: dict[str, tuple[int | None, str]] = {}
    sized = []
    for job in jobs:
        shape = Shape.of(job)
        need = need_mib(job, shape.ranks_per_node)
        key = repr([sbatch_options(job), need])
        if key not in decided:
            decided[key] = _decide(policy, job, shape, need) if need else (None, "")
        mib, _ = decided[key]
        sized.append(_asking(job, mib) if mib else job)
    return sized, list(dict.fromkeys(note for _, note in decided.values() if note))


def preview(jobs: list[Job]) -> list[str]:
    """Return the notes about memory for a dry run, without asking Slurm."""
    notes, largest = [], 0
    for job in jobs:
        shape = Shape.of(job)
        need = need_mib(job, shape.ranks_per_node)
        note = _check_memory_key(job, shape, need)
        if note is None:
            largest = max(largest, need)
        elif note:
            notes.append(note)
    if largest:
        notes.append(
            f"a node may need up to {_gib(largest)} of host memory. At submission, a job also asks for "
            "what it needs if the site's default is less; launcher.mem sets it"
        )
    return list(dict.fromkeys(notes))


def _decide(policy: Policy, job: Job, shape: Shape, need: int) -> tuple[int | None, str]:
    """Return the MiB that each node of the job should ask for, or None, and a note for the user."""
    note = _check_memory_key(job, shape, need)
    if note is not None:
        return None, note
    try:
        offer = policy.offer(job)
    except client.SlurmError as error:
        return (
            None,
            f"a node may need {_gib(need)} of host memory, and the site's default is unknown: {error}",
        )
    if offer is None or need <= offer.least_default:
        return None, ""
    short = _about(job, shortage(need, "the site's default is", offer.least_default))
    if not offer.scheduled:
        return None, f"{short}; Slurm does not schedule memory here, so none is asked for"
    mib = min(max(need, offer.most_default), offer.limit)
    if mib <= offer.least_default or mib < offer.most_default:
        return None, f"{short}; the site allows no request above its defaults"
    # Submitting twice would be unsafe, as sbatch may report an error for a job that Slurm has taken.
    refusal = script.trial(sbatch_options(_asking(job, mib)))
    if refusal and refusal != script.trial(sbatch_options(job)):
        return None, f"{short}; sbatch refuses --mem={mib}M, so none is asked for: {refusal}"
    if mib < need:
        return mib, _about(job, shortage(need, "the most that it can ask for is", mib))
    return mib, f"{short}, so it asks for {_gib(mib)}; launcher.mem sets another amount"


def _check_memory_key(job: Job, shape: Shape, need: int) -> str | None:
    """Return a warning if the user's memory key gives too little, and an empty string if it is enough.

    Return None if the user has set no memory key.
    """
    options = sbatch_options(job)
    times = {"mem": 1, "mem-per-cpu": shape.cpus_per_node, "mem-per-gpu": shape.ranks_per_node}
    for option in _OPTIONS.keys() & options.keys():
        key = _OPTIONS[option]
        have = mebibytes(str(options[option])) * times[option]
        whole_node = option != "mem" and "exclusive" in options  # with more CPUs and GPUs than it asked for
        if 0 < have < need and not whole_node:
            return _about(job, shortage(need, f"launcher.{key}={site_of(job)[key]} gives", have))
        return ""
    return None


def _asking(job: Job, mib: int) -> Job:
    def asking(config: Config) -> Config:
        return config | {"launcher": config["launcher"] | {"mem": f"{mib}M"}}

    return Job([replace(point, config=asking(point.config)) for point in job.points])


def _about(job: Job, note: str) -> str:
    return f"for {counted(job.n_gpus, 'rank')}, {note}"


def _gib(mib: int) -> str:
    return f"{round(mib / 1024, 1):g} GiB"
