"""This module groups points into jobs. The points of a job reuse the same running ranks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from results.keys import value_at
from results.store.records import Point
from workloads.config import PointConfig
from workloads.registry import config_of, spec_of


@dataclass(frozen=True)
class Job:
    """A Job is a list of points that run one after another on the same ranks."""

    points: list[Point]

    @property
    def n_gpus(self) -> int:
        """Return the number of ranks that the job starts. A forecast of any layout starts one."""
        return self.points[0].processes

    @property
    def config(self) -> PointConfig[Any]:
        """Return the first point's config. The other points agree with it in every per-job key."""
        return config_of(self.points[0])

    @property
    def env(self) -> dict[str, str]:
        return dict(self.config.env)


def group(points: Iterable[Point], isolate: bool) -> list[Job]:
    """Group points into jobs. The smallest come first, so that each baseline precedes its points."""
    jobs: dict[str, list[Point]] = {}
    for point in points:
        fixed = {name: value_at(point.config, name) for name, key in point.traits.keys.items() if key.per_job}
        runs_alone = isolate or config_of(point).profile  # the profiler leaves memory and hooks behind
        key = point.id if runs_alone else json.dumps([point.processes, fixed], sort_keys=True)
        jobs.setdefault(key, []).append(point)
    return sorted((Job(_by_weights(members)) for members in jobs.values()), key=lambda job: job.n_gpus)


def _by_weights(points: list[Point]) -> list[Point]:
    """Order a job's points so that those with the same weights are adjacent, and the weights load once."""
    groups: dict[str, list[Point]] = {}
    for point in points:
        key = json.dumps(spec_of(point.config).weights_key(config_of(point)))
        groups.setdefault(key, []).append(point)
    return list(chain.from_iterable(groups.values()))
