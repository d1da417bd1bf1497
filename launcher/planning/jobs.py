"""Which points share warm ranks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from results.store.records import Point


@dataclass(frozen=True)
class Job:
    """Points that run in turn on the same ranks."""

    points: list[Point]

    @property
    def n_gpus(self) -> int:
        return self.points[0].n_gpus

    @property
    def env(self) -> dict[str, str]:
        return dict(self.points[0].config["env"])


def group(points: Iterable[Point], isolate: bool) -> list[Job]:
    """Smallest first, so that each baseline is there before the points that are checked against it."""
    jobs: dict[str, list[Point]] = {}
    for point in points:
        config = point.config
        # One kind of workload to a job: what one keeps warm must not count in another's peak memory.
        shared = [point.processes, *(config[key] for key in ("env", "device", "threads"))]
        shared += [] if point.forecast else [config["launcher"]]  # a forecast's keys ask for no resources
        alone = isolate or config["profile"]  # the profiler leaves memory and hooks behind
        key = point.id if alone else json.dumps([*shared, config["workload"]["target"]], sort_keys=True)
        jobs.setdefault(key, []).append(point)
    return sorted((Job(_by_weights(members)) for members in jobs.values()), key=lambda job: job.n_gpus)


def _by_weights(points: list[Point]) -> list[Point]:
    """Points that need the same weights on each rank follow one another, so they load once."""
    runs: dict[str, list[Point]] = {}
    for point in points:
        config, layout = point.config, point.config["parallel"]
        key = json.dumps([config["model"], config["dtype"], layout["tensor"], layout["pipefusion"]])
        runs.setdefault(key, []).append(point)
    return [point for run in runs.values() for point in run]
