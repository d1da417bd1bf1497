"""Corrects a cluster's figures, so that the layouts which ran on it are priced as they were measured."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import msgspec
import numpy as np

from results import units
from results.store.files import read_json, reading, write_json
from results.store.folder import SweepFolder
from results.store.records import Cell
from workloads.forecast.links import Cluster, Correction, apart
from workloads.forecast.pricing import computing_doubt, latency_columns, latency_s
from workloads.forecast.trace import Traced

# How far each figure is expected to be off, as a logarithm. A few layouts cannot tell four factors apart, so
# a miss goes to the figures that were assumed, before the computing, which was timed.
_DOUBT = np.array(Correction(link=0.5, network=0.5, overlap=0.5, computing=0.05))
_NOISE = 0.03  # of the steadiest latency, likewise
_EVIDENCE = 4  # a factor must lower chi-squared by more than this (two sigma)
_NUDGE, _SETTLED, _MOST_ROUNDS = 0.05, 0.02, 10

Misses = Callable[[np.ndarray], np.ndarray]  # each example's, over its noise, by the factors' logarithms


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
    """Return the correction for layouts of so many ranks. Examples of other sizes count for less.

    A factor is corrected only if that also helps the examples that it was not fitted to. Otherwise one
    unsteady timing would spoil the other layouts.
    """
    distances = np.array([apart(example.ranks, ranks) for example in examples])
    noise = np.array([example.noise for example in examples]) * (distances / distances.min()) ** 2

    def misses(logs: np.ndarray) -> np.ndarray:
        return np.array([example.miss(logs) for example in examples]) / noise

    every = np.ones(len(_DOUBT), bool)
    slopes, before = _slopes(misses, _solve(misses, every)), misses(np.zeros(len(_DOUBT)))
    choices = [np.array(free) for free in product([False, True], repeat=len(_DOUBT))]
    confirmed = min(choices, key=lambda free: _left_out_misses(slopes, before, free) + _EVIDENCE * free.sum())
    return Correction(*map(float, np.exp(_solve(misses, confirmed))))


def _solve(misses: Misses, free: np.ndarray) -> np.ndarray:
    """Return the logarithms of the factors that fit best, by Gauss-Newton steps in those that are `free`."""
    logs = np.zeros(len(_DOUBT))
    for _ in range(_MOST_ROUNDS if free.any() else 0):
        step = _step(_slopes(misses, logs), misses(logs), logs, free)
        logs += step / max(abs(step).max(), 1)  # a hidden transfer has no slope until it shows
        if abs(step).max() < _SETTLED:
            break
    return logs


def _slopes(misses: Misses, logs: np.ndarray) -> np.ndarray:
    """Return how each example's miss changes with each factor's logarithm."""
    here = misses(logs)
    return np.transpose([(misses(logs + _NUDGE * unit) - here) / _NUDGE for unit in np.eye(len(logs))])


def _step(slopes: np.ndarray, misses: np.ndarray, logs: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return the least-squares change to `logs`, where each factor is also drawn towards 1 by its doubt."""
    matrix = np.vstack([slopes, np.diag(1 / _DOUBT)])[:, free]
    step = np.zeros(len(logs))
    step[free] = np.linalg.lstsq(matrix, -np.concatenate([misses, logs / _DOUBT]))[0]
    return step


def _left_out_misses(slopes: np.ndarray, misses: np.ndarray, free: np.ndarray) -> float:
    """Return chi-squared where each example is predicted by a linear fit to all the others."""
    total = 0.0
    for left_out in range(len(misses)):
        others = np.arange(len(misses)) != left_out
        logs = _step(slopes[others], misses[others], np.zeros(len(_DOUBT)), free)
        total += float(misses[left_out] + slopes[left_out] @ logs) ** 2
    return total


_FILE = "lessons.json"


@dataclass(frozen=True)
class LearnedCorrection:
    """The correction for the layouts of one size on one site's links."""

    site: str
    ranks: int
    examples: int = 0  # how many real points it comes from
    correction: Correction = Correction()  # noqa: RUF009 (it is a tuple)
    left_over: float = 1.0  # the largest factor by which those are still missed

    def columns(self, traced: Traced, cluster: Cluster) -> dict[str, Cell]:
        """Return a point's latency columns under this correction, and those that describe it."""
        columns = latency_columns(traced, replace(cluster, correction=self.correction), self.left_over)
        description = self._describe(traced.layout.world_size, cluster) if self.examples else None
        return columns | {"forecast_learned": description, "forecast_given": False}

    def _describe(self, ranks: int, cluster: Cluster) -> str:
        changed = {name: factor for name, factor in self.correction._asdict().items() if factor != 1}
        factors = ", ".join(f"{name} {units.ratio(factor)}" for name, factor in changed.items())
        return (
            f"from {units.counted(self.examples, 'real point')}, for {ranks} ranks on {cluster.name(ranks)}: "
            f"{factors or 'nothing to correct that a left-out layout confirms'}; "
            f"they are still missed by up to {self.left_over - 1:.0%}"
        )


def store(folder: SweepFolder, lessons: list[LearnedCorrection]) -> None:
    write_json(folder.path / _FILE, {"lessons": msgspec.to_builtins(lessons)})


def nearest(folder: SweepFolder, site: str, ranks: int) -> LearnedCorrection | None:
    """Return the folder's lesson for these links that is nearest in size, if it has learned."""
    stored = read_json(folder.path / _FILE) or {"lessons": []}
    with reading(folder.path / _FILE):
        lessons = msgspec.convert(stored.get("lessons"), list[LearnedCorrection])
    own = [lesson for lesson in lessons if lesson.site == site] or [LearnedCorrection(site, ranks)]
    return min(own, key=lambda lesson: apart(lesson.ranks, ranks)) if lessons else None
