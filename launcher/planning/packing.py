"""The arithmetic of sharing a machine: how many devices a job takes, and which.

Devices are indices into a table of their distances. Cores have an empty table, as any will do.
"""

from collections.abc import Sequence
from itertools import combinations

from launcher.planning.jobs import Job
from results.store.records import Point
from workloads.registry import config_of

Distances = Sequence[Sequence[int]]


def width(point: Point, on_gpus: bool, devices: int) -> int:
    """How many of these GPUs or cores a point takes. One that wants more shares them all among its ranks."""
    ranks = 1 if point.forecast else point.n_gpus
    return min(ranks if on_gpus else ranks * config_of(point).threads, devices)


def split(job: Job, lanes: int) -> list[Job]:
    """Cut a job into at most `lanes` even parts. Consecutive points stay together, as they share weights."""
    total = len(job.points)
    parts = min(lanes, total)
    return [Job(job.points[total * part // parts : total * (part + 1) // parts]) for part in range(parts)]


def closest(free: Sequence[int], count: int, distances: Distances) -> list[int]:
    """`count` free devices that are close together, in an order in which the first few are too.

    Of equally close groups it takes the farthest from the rest, which leaves whole groups for wider jobs.
    """
    if not distances:
        return list(free[:count])

    def grown(seed: int) -> list[int]:
        group = [seed]
        while len(group) < count:
            rest = (device for device in free if device not in group)
            group.append(min(rest, key=lambda device: sum(distances[device][one] for one in group)))
        return group

    def cost(group: list[int]) -> tuple[tuple[int, int], int]:
        apart = sum(distances[one][other] for one in group for other in free if other not in group)
        return _spread(group, distances), -apart

    return min(map(grown, free), key=cost)


def place(free: Sequence[int], count: int, distances: Distances) -> list[int] | None:
    """The devices for a job, or None if it must wait.

    It waits for a group as close as it would get alone, so that its time does not depend on its turn.
    """
    if count > len(free):
        return None
    group = closest(free, count, distances)
    if not distances:
        return group
    ideal = closest(range(len(distances)), count, distances)
    return group if _spread(group, distances) <= _spread(ideal, distances) else None


def _spread(group: Sequence[int], distances: Distances) -> tuple[int, int]:
    links = [distances[one][other] for one, other in combinations(group, 2)]
    return max(links, default=0), sum(links)
