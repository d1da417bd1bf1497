"""Corrects a cluster's figures, so that the layouts which ran on it are priced as they were measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workloads.forecast.links import Cluster, Correction, apart
from workloads.forecast.pricing import latency_s
from workloads.forecast.traced import Traced

# How far each figure is expected to be off, as a logarithm. A few layouts cannot tell four factors apart, so
# a miss goes to the figures that were assumed, before the computing, which was timed.
_DOUBT = np.array(Correction(link=0.5, network=0.5, overlap=0.5, computing=0.05))
_NOISE = 0.03  # of a measured latency, likewise
_NUDGE, _SETTLED, _MOST_ROUNDS = 0.05, 0.02, 10


@dataclass(frozen=True)
class Example:
    """A point that was both forecast and run."""

    traced: Traced
    cluster: Cluster
    measured_s: float

    @property
    def ranks(self) -> int:
        return self.traced.layout.world_size

    def miss(self, logs: np.ndarray) -> float:
        """The logarithm of its forecast over its measurement, given those of the factors."""
        corrected = replace(self.cluster, correction=Correction(*map(float, np.exp(logs))))
        return math.log(latency_s(self.traced, corrected) / self.measured_s)


def fit(examples: Sequence[Example], ranks: int) -> Correction:
    """For layouts of so many ranks, by Gauss-Newton steps. Examples of other sizes count for less."""
    distances = np.array([apart(example.ranks, ranks) for example in examples])
    noise, logs = _NOISE * (distances / distances.min()) ** 2, np.zeros(len(_DOUBT))
    for _ in range(_MOST_ROUNDS):
        misses = np.array([example.miss(logs) for example in examples])
        nudged = [[example.miss(logs + _NUDGE * one) for one in np.eye(len(logs))] for example in examples]
        slopes = (np.array(nudged) - misses[:, None]) / _NUDGE
        system = np.vstack([slopes / noise[:, None], np.diag(1 / _DOUBT)])
        step = np.linalg.lstsq(system, -np.concatenate([misses / noise, logs / _DOUBT]))[0]
        logs += step / max(abs(step).max(), 1)  # a hidden transfer has no slope until it shows
        if abs(step).max() < _SETTLED:
            break
    return Correction(*map(float, np.exp(logs)))
