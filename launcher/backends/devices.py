"""This module chooses the GPUs or cores of a local runner, and leases them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from launcher.backends import leases
from launcher.config.schema import LocalSchema
from launcher.monitor.progress import Monitor
from launcher.planning import packing
from launcher.planning.jobs import Job
from results.units import counted
from workloads.runtime import gpus

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Share:
    """A Share is the part of the machine that a runner may use. Without devices, it may use any."""

    jobs: list[Job]  # the jobs, split into parts if that keeps more devices busy
    gpus: list[str] = field(default_factory=list)  # their UUIDs
    cores: list[int] = field(default_factory=list)
    distances: list[list[int]] = field(default_factory=list)
    side_by_side: bool = False


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def may_use_gpus(job: Job) -> bool:
    return job.config.device != "cpu" and has_gpu_driver()


@contextmanager
def share(monitor: Monitor, jobs: list[Job]) -> Iterator[Share]:
    """Lease devices for jobs that have the same environment and kind of device, waiting if necessary."""
    first = jobs[0]
    packed = LocalSchema.of(first.config.launcher).side_by_side
    # Ranks apply the job's `env` last, so if that names GPUs, no others can be chosen.
    pinned = first.env.get(gpus.VISIBLE)
    listed = os.environ.get(gpus.VISIBLE) if pinned is None else pinned
    cards = gpus.visible(listed) if may_use_gpus(first) else []
    if packed and (cards is None or (cards and pinned)):
        why = f"env.{gpus.VISIBLE} fixes their GPUs" if cards else "NVML shows no whole GPUs to share out"
        monitor.listener.note(f"jobs run one at a time, as {why}")
        packed = False

    if cards:
        with _gpus(monitor, jobs, cards, packed, bool(pinned)) as ours:
            yield ours
    elif packed:
        with _cores(monitor, jobs) as ours:
            yield ours
    else:  # CPU sweeps that are not packed neither wait nor are waited for
        yield Share(jobs)


@contextmanager
def _gpus(
    monitor: Monitor, jobs: list[Job], cards: list[gpus.Gpu], packed: bool, pinned: bool
) -> Iterator[Share]:
    least, most = _needs(jobs, True, len(cards))
    cards = cards[:least] if pinned else cards
    distances = gpus.distances(cards)

    def choose(free: list[int]) -> list[int]:
        idle = [index for index in free if not cards[index].pids()]
        free = idle if len(idle) >= least else free
        count = min(most, len(free)) if packed else least
        # If all GPUs are taken, they keep the order in which the user listed them.
        return free if count == len(cards) else packing.closest(free, count, distances)

    def distances_from(gpu: int, others: list[int]) -> list[int]:
        return [distances[gpu][other] for other in others]

    with _leased(monitor, [gpu.uuid for gpu in cards], least, choose, "GPU") as chosen:
        yield Share(
            _split(jobs, True, len(chosen)) if packed else jobs,
            gpus=[cards[index].uuid for index in chosen],
            distances=[distances_from(gpu, chosen) for gpu in chosen],
            side_by_side=packed,
        )


@contextmanager
def _cores(monitor: Monitor, jobs: list[Job]) -> Iterator[Share]:
    cores = sorted(os.sched_getaffinity(0))
    least, most = _needs(jobs, False, len(cores))
    names = [f"core-{core}" for core in cores]
    with _leased(monitor, names, least, lambda free: free[:most], "core") as chosen:
        leased = [cores[index] for index in chosen]
        yield Share(_split(jobs, False, len(leased)), cores=leased, side_by_side=True)


def _needs(jobs: list[Job], on_gpus: bool, devices: int) -> tuple[int, int]:
    """Return the fewest devices that the jobs can run on, and the most that they can keep busy."""
    widths = [packing.width(point, on_gpus, devices) for job in jobs for point in job.points]
    return max(widths), sum(widths)


def _split(jobs: list[Job], on_gpus: bool, devices: int) -> list[Job]:
    """Split each job into as many parts as can run at once on this many devices."""
    parts = []
    for job in jobs:
        workers = devices // packing.width(job.points[0], on_gpus, devices)
        parts += packing.split(job, workers)
    return parts


@contextmanager
def _leased(
    monitor: Monitor, names: Sequence[str], least: int, choose: leases.Choose, unit: str
) -> Iterator[list[int]]:
    """Lease at least `least` of the named devices, and yield their indices. `unit` is "GPU" or "core"."""
    announced: list[str] = []

    def waiting(holders: list[str]) -> None:
        monitor.poll()
        if holders and holders != announced:
            announced[:] = holders
            monitor.listener.waiting(counted(least, unit), f"held by {', '.join(holders)}")

    try:
        claim = leases.Leases(names, monitor.folder.path)
    except OSError as error:
        warning = f"warning: {unit}s are not leased, so another sweep may take the same ones: {error}"
        monitor.listener.say(f"{warning}; {leases.VARIABLE} names the folder", "yellow")
        claim = None
    if claim is None:
        yield choose(list(range(len(names))))
        return
    with closing(claim):
        chosen = claim.take(least, choose, waiting)
        monitor.listener.stopped_waiting()
        yield chosen
