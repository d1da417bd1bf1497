"""Corrects a cluster's figures, so that the layouts which ran on it are priced as they were measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workloads.forecast.links import Cluster, Correction, apart
from workloads.forecast.pricing import computing_doubt, latency_s
from workloads.forecast.traced import Traced

# How far each figure is expected to be off, as a logarithm. A few layouts cannot tell four factors apart, so
# a miss goes to the figures that were assumed, before the computing, which was timed.
_DOUBT = np.array(Correction(link=0.5, network=0.5, overlap=0.5, computing=0.05))
_NOISE = 0.03  # of the steadiest latency, likewise
_EVIDENCE = 4  # the fall in squared misses, in units of noise, that chance seldom gives: two deviations
_NUDGE, _SETTLED, _MOST_ROUNDS = 0.05, 0.02, 10


@dataclass(frozen=True)
class Example:
    """A point that was both forecast and run."""

    traced: Traced
    cluster: Cluster
    measured_s: float
    measured_doubt: float = 0.0  # how far its repeats' interval reaches either way: 0.1 is ±10%

    @property
    def ranks(self) -> int:
        return self.traced.layout.world_size

    @property
    def noise(self) -> float:
        """The miss that chance explains, as one deviation. The range of its computing stands for two."""
        return math.hypot(_NOISE, self.measured_doubt, computing_doubt(self.traced, self.cluster) / 2)

    def miss(self, logs: np.ndarray) -> float:
        """The logarithm of its forecast over its measurement, given those of the factors."""
        corrected = replace(self.cluster, correction=Correction(*map(float, np.exp(logs))))
        return math.log(latency_s(self.traced, corrected) / self.measured_s)


def left_over(examples: Sequence[Example], ranks: int, by: Correction) -> float:
    """The largest factor by which the corrected forecast still misses an example of the nearest size."""
    nearest = min(apart(example.ranks, ranks) for example in examples)
    return math.exp(max(abs(one.miss(np.log(by))) for one in examples if apart(one.ranks, ranks) == nearest))


def fit(examples: Sequence[Example], ranks: int) -> Correction:
    """For layouts of so many ranks, by Gauss-Newton steps. Examples of other sizes count for less.

    Misses that chance explains correct nothing, as fitting them would spoil the other layouts.
    """
    distances = np.array([apart(example.ranks, ranks) for example in examples])
    noise = np.array([example.noise for example in examples]) * (distances / distances.min()) ** 2

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([[example.miss(logs) for example in examples] / noise, logs / _DOUBT])

    logs = np.zeros(len(_DOUBT))
    before = now = residuals(logs)
    for _ in range(_MOST_ROUNDS):
        slopes = [(residuals(logs + _NUDGE * one) - now) / _NUDGE for one in np.eye(len(logs))]
        step = np.linalg.lstsq(np.transpose(slopes), -now)[0]
        logs += step / max(abs(step).max(), 1)  # a hidden transfer has no slope until it shows
        now = residuals(logs)
        if abs(step).max() < _SETTLED:
            break
    return Correction(*map(float, np.exp(logs))) if before @ before - now @ now > _EVIDENCE else Correction()
