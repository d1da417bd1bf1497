"""This module fits corrections to a forecast from a real sweep, and stores them in the forecast's folder.

A correction scales the assumed speeds of a cluster, so that the layouts that really ran on it are forecast as
they were measured.
"""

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
from workloads.forecast.links import Cluster, Correction, size_ratio
from workloads.forecast.pricing import compute_uncertainty, latency_columns, latency_s
from workloads.forecast.trace import Traced

# The expected error of each factor, as a logarithm. A few layouts cannot determine four factors, so an error
# is put down to the links, which were assumed, sooner than to the compute time, which was measured.
_PRIOR_SIGMA = np.array(Correction(link=0.5, network=0.5, overlap=0.5, computing=0.05))
_NOISE = 0.03  # the relative noise of even the steadiest latency
_EVIDENCE = 4  # a factor must lower chi-squared by more than this (two sigma)
_DIFFERENCE_STEP = 0.05  # for the numerical derivatives
_CONVERGED_STEP = 0.02
_MAX_ROUNDS = 10

# Maps the logarithms of the factors to each example's error, in units of its noise.
Residuals = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Example:
    """An Example is a point that was both forecast and run."""

    traced: Traced
    cluster: Cluster
    measured_s: float
    measured_uncertainty: float = 0.0  # the half-width of its confidence interval: 0.1 is ±10%

    @property
    def ranks(self) -> int:
        return self.traced.layout.world_size

    @property
    def noise(self) -> float:
        """Return the standard deviation of the error that chance alone explains.

        The range of the compute time counts as two standard deviations.
        """
        return math.hypot(
            _NOISE, self.measured_uncertainty, compute_uncertainty(self.traced, self.cluster) / 2
        )

    def residual(self, logs: np.ndarray) -> float:
        """Return the logarithm of forecast over measured latency, given the logarithms of the factors."""
        corrected = replace(self.cluster, correction=Correction(*map(float, np.exp(logs))))
        return math.log(latency_s(self.traced, corrected) / self.measured_s)


def left_over(examples: Sequence[Example], ranks: int, by: Correction) -> float:
    """Return the largest factor by which the corrected forecast is off, on examples of the nearest size."""
    smallest = min(size_ratio(example.ranks, ranks) for example in examples)
    closest = [example for example in examples if size_ratio(example.ranks, ranks) == smallest]
    return math.exp(max(abs(example.residual(np.log(by))) for example in closest))


def fit(examples: Sequence[Example], ranks: int) -> Correction:
    """Return the correction for layouts of `ranks` ranks. Examples of other sizes count for less.

    A factor is corrected only if that also helps the examples that it was not fitted to. Otherwise one
    unsteady timing would spoil the other layouts.
    """
    distances = np.array([size_ratio(example.ranks, ranks) for example in examples])
    noise = np.array([example.noise for example in examples]) * (distances / distances.min()) ** 2

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.array([example.residual(logs) for example in examples]) / noise

    factors = len(_PRIOR_SIGMA)
    slopes = _slopes(residuals, _solve(residuals, free=np.ones(factors, bool)))
    uncorrected = residuals(np.zeros(factors))

    def penalised_error(free: np.ndarray) -> float:
        return _leave_one_out_error(slopes, uncorrected, free) + _EVIDENCE * int(free.sum())

    subsets = [np.array(free) for free in product([False, True], repeat=factors)]
    confirmed = min(subsets, key=penalised_error)
    return Correction(*map(float, np.exp(_solve(residuals, confirmed))))


def _solve(residuals: Residuals, free: np.ndarray) -> np.ndarray:
    """Return the logarithms of the factors that fit best, by Gauss-Newton steps in those that are `free`."""
    logs = np.zeros(len(_PRIOR_SIGMA))
    for _ in range(_MAX_ROUNDS if free.any() else 0):
        step = _step(_slopes(residuals, logs), residuals(logs), logs, free)
        logs += step / max(abs(step).max(), 1)  # short steps, as a fully overlapped transfer has no slope
        if abs(step).max() < _CONVERGED_STEP:
            break
    return logs


def _slopes(residuals: Residuals, logs: np.ndarray) -> np.ndarray:
    """Return how each example's residual changes with each factor's logarithm."""
    here = residuals(logs)
    changes = [residuals(logs + _DIFFERENCE_STEP * unit) - here for unit in np.eye(len(logs))]
    return np.transpose(changes) / _DIFFERENCE_STEP


def _step(slopes: np.ndarray, residuals: np.ndarray, logs: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return the least-squares change to `logs`, with a prior that draws each factor towards 1."""
    matrix = np.vstack([slopes, np.diag(1 / _PRIOR_SIGMA)])[:, free]
    step = np.zeros(len(logs))
    step[free] = np.linalg.lstsq(matrix, -np.concatenate([residuals, logs / _PRIOR_SIGMA]))[0]
    return step


def _leave_one_out_error(slopes: np.ndarray, residuals: np.ndarray, free: np.ndarray) -> float:
    """Return chi-squared where each example is predicted by a linear fit to all the others."""
    total = 0.0
    for left_out in range(len(residuals)):
        others = np.arange(len(residuals)) != left_out
        logs = _step(slopes[others], residuals[others], np.zeros(len(_PRIOR_SIGMA)), free)
        total += float(residuals[left_out] + slopes[left_out] @ logs) ** 2
    return total


_FILE = "lessons.json"


@dataclass(frozen=True)
class LearnedCorrection:
    """A LearnedCorrection applies to the layouts with one number of ranks, on one set of links."""

    site: str
    ranks: int
    examples: int = 0  # how many real points it comes from
    correction: Correction = Correction()  # noqa: RUF009 (it is a tuple)
    left_over: float = 1.0  # the largest factor by which the corrected forecast of those points is off

    def columns(self, traced: Traced, cluster: Cluster) -> dict[str, Cell]:
        """Return a point's latency columns under this correction, and those that describe it."""
        columns = latency_columns(traced, replace(cluster, correction=self.correction), self.left_over)
        description = self._describe(traced.layout.world_size, cluster) if self.examples else None
        return columns | {"forecast_learned": description, "forecast_given": False}

    def _describe(self, ranks: int, cluster: Cluster) -> str:
        changed = {name: factor for name, factor in self.correction._asdict().items() if factor != 1}
        factors = ", ".join(f"{name} {units.ratio(factor)}" for name, factor in changed.items())
        factors = factors or "nothing to correct, as no correction helped the layouts left out of its fit"
        return (
            f"from {units.counted(self.examples, 'real point')}, for {ranks} ranks on {cluster.name(ranks)}: "
            f"{factors}; these points are still missed by up to {self.left_over - 1:.0%}"
        )


def store(folder: SweepFolder, corrections: list[LearnedCorrection]) -> None:
    """Save the corrections in a forecast's folder, so that points that are appended later get them too."""
    write_json(folder.path / _FILE, {"lessons": msgspec.to_builtins(corrections)})


def nearest(folder: SweepFolder, site: str, ranks: int) -> LearnedCorrection | None:
    """Return the stored correction for these links that is nearest in size, or None if none is stored."""
    stored = read_json(folder.path / _FILE) or {"lessons": []}
    with reading(folder.path / _FILE):
        corrections = msgspec.convert(stored.get("lessons"), list[LearnedCorrection])
    if not corrections:
        return None
    for_site = [correction for correction in corrections if correction.site == site]
    neutral = LearnedCorrection(site, ranks)
    return min(for_site, key=lambda correction: size_ratio(correction.ranks, ranks), default=neutral)
