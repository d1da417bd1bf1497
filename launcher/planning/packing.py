"""This module decides how many of a machine's devices a job takes, and which ones.

Devices are indices into a table of their distances. For CPU cores the table is empty, as any core will do.
"""

from collections.abc import Sequence
from itertools import combinations

from launcher.planning.jobs import Job
from results.store.records import Point
from workloads.registry import config_of

Distances = Sequence[Sequence[int]]


def width(point: Point, on_gpus: bool, devices: int) -> int:
    """Return how many GPUs or cores a point takes. If it wants more than there are, its ranks share them."""
    ranks = 1 if point.forecast else point.n_gpus
    return min(ranks if on_gpus else ranks * config_of(point).threads, devices)


def split(job: Job, workers: int) -> list[Job]:
    """Cut a job into at most `workers` even parts. Adjacent points stay together, to share weights."""
    total = len(job.points)
    parts = min(workers, total)
    return [Job(job.points[total * part // parts : total * (part + 1) // parts]) for part in range(parts)]


def closest(free: Sequence[int], count: int, distances: Distances) -> list[int]:
    """Return `count` free devices that are close together, ordered so that the first few are close too.

    Among equally close groups it takes the one farthest from the rest, to leave whole groups for wider jobs.
    """
    if not distances:
        return list(free[:count])

    def distance_to(group: list[int], device: int) -> int:
        return sum(distances[device][member] for member in group)

    def grown(seed: int) -> list[int]:
        group = [seed]
        while len(group) < count:
            rest = (device for device in free if device not in group)
            group.append(min(rest, key=lambda device: distance_to(group, device)))
        return group

    def cost(group: list[int]) -> tuple[tuple[int, int], int]:
        apart = sum(distance_to(group, device) for device in free if device not in group)
        return _spread(group, distances), -apart

    return min(map(grown, free), key=cost)


def place(free: Sequence[int], count: int, distances: Distances) -> list[int] | None:
    """Return the devices for a job, or None if it must wait.

    A job waits for devices as close as those of an idle machine, so that its time does not depend on others.
    """
    if count > len(free):
        return None
    group = closest(free, count, distances)
    if not distances:
        return group
    ideal = closest(range(len(distances)), count, distances)
    return group if _spread(group, distances) <= _spread(ideal, distances) else None


def _spread(group: Sequence[int], distances: Distances) -> tuple[int, int]:
    """Return the longest distance within a group of devices, and the sum of all distances."""
    links = [distances[first][second] for first, second in combinations(group, 2)]
    return max(links, default=0), sum(links)
