"""This module estimates how much each point's latency varies from one sweep to the next.

Ten nights fix a point's median well, but its standard deviation only to about a quarter. A limit that allows
for that error is too wide to catch a 15% slowdown. So each point's variance is blended with those of the
other points, as far as they look alike: this is the moderated t-test (Smyth, 2004). Everything is computed on
the logarithms of latencies, so that fast and slow points can be pooled.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

FEWEST_SWEEPS = 5  # fewer values say too little about a variance
FALSE_ALARMS = 0.002  # the chance that noise alone takes any point of a sweep above its margin

_OUTLIER = 5  # in standard deviations
_MAD_TO_DEVIATION = 1.4826  # for normal noise
_LEAST_DEVIATION = 0.001  # equal timings would give a variance of zero, which has no logarithm

Array = NDArray[np.float64]


def margins(histories: Sequence[Sequence[float]]) -> list[float]:
    """Return, for each point's latencies, the factor by which noise may move the next one from their median.

    Each history must have at least `FEWEST_SWEEPS` values.
    """
    if not histories:
        return []
    samples = _without_outliers([np.log(history) for history in histories])
    sizes = np.array([len(sample) for sample in samples], float)
    variances = np.maximum([sample.var(ddof=1) for sample in samples], _LEAST_DEVIATION**2)
    freedom = sizes - 1  # degrees of freedom
    typical, weight = _prior(variances, freedom)
    blended = (freedom * variances + weight * typical) / (freedom + weight)
    median_error = math.pi / (2 * sizes)  # the variance of a median, as a share of that of one value
    deviations = np.sqrt(blended * (1 + median_error))
    limits = _t_quantile(1 - FALSE_ALARMS / len(samples), freedom + weight) * deviations
    return [math.exp(limit) for limit in limits]


def _without_outliers(samples: list[Array]) -> list[Array]:
    """Drop values far from their median, so that one bad night cannot hide the slowdowns after it."""
    distances = [np.abs(sample - np.median(sample)) for sample in samples]
    deviations = [_MAD_TO_DEVIATION * float(np.median(distance)) for distance in distances]
    floor = max(float(np.median(deviations)), _LEAST_DEVIATION)
    return [
        sample[distance <= _OUTLIER * max(deviation, floor)]
        for sample, distance, deviation in zip(samples, distances, deviations, strict=True)
    ]


def _prior(variances: Array, freedom: Array) -> tuple[float, float]:
    """Return the typical variance of the points, and its weight in degrees of freedom.

    The weight is high if the variances differ no more than sampling explains, and low if some points really
    are noisier than others. With d degrees of freedom, the logarithm of a sample variance has a bias of about
    -1/d and a variance of about 2/(d - 1).
    """
    if len(variances) == 1:
        return 0.0, 0.0
    logs = np.log(variances) + 1 / freedom
    excess = float(logs.var(ddof=1) - np.mean(2 / (freedom - 1)))
    weight = float(freedom.sum() - freedom.max())  # all that the other points can contribute
    if excess > 0:
        weight = min(weight, 1 + 2 / excess)
    return math.exp(logs.mean() - 1 / weight), weight


def _t_quantile(probability: float, freedom: Array) -> Array:
    """Return a quantile of Student's t distribution, by Wallace's approximation."""
    normal = NormalDist().inv_cdf(probability) * (8 * freedom + 3) / (8 * freedom + 1)
    return np.sqrt(freedom * np.expm1(normal**2 / freedom))
