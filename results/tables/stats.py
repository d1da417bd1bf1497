"""This module computes statistics of timings, and the tolerances of outputs. Ranks import it too."""

import math
import statistics
from collections.abc import Mapping, Sequence

CONFIDENCE = 0.9
NOISE = 0.1  # an interval wider than this share of its median is noisy
LAG = 0.1  # how far a rank must trail the others to be a straggler

# The docs of the output check say how these two were chosen.
_ROUNDING_MARGIN = 2
_WIDEST_TOLERANCE = 0.25


def slowest(latencies_by_rank: Sequence[Sequence[float]]) -> list[float]:
    """Return the duration of each repeat, which lasts as long as its slowest rank."""
    return [max(repeat) for repeat in zip(*latencies_by_rank, strict=True)]


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Return the narrowest pair of order statistics that holds the true median with probability `CONFIDENCE`.

    This assumes no distribution. Fewer than five samples cannot reach that probability, and give their range.
    """
    ordered = sorted(samples)
    count = len(ordered)
    trimmed = 0
    tail = 1  # of 2**count outcomes, this many leave at most `trimmed` samples below the median
    while True:
        tail += math.comb(count, trimmed + 1)
        if 2 * tail / 2**count > 1 - CONFIDENCE:
            return ordered[trimmed], ordered[-1 - trimmed]
        trimmed += 1


def straggler(latencies_by_rank: Sequence[Sequence[float]]) -> int | None:
    """Return the rank that trails the median of the others by `LAG` in each of three or more repeats."""
    if len(latencies_by_rank) < 2 or len(latencies_by_rank[0]) < 3:
        return None
    first_repeat = [latencies[0] for latencies in latencies_by_rank]
    if max(first_repeat) <= (1 + LAG) * min(first_repeat):  # this usual case saves all the medians
        return None
    medians = [statistics.median(latencies) for latencies in latencies_by_rank]
    suspect = medians.index(max(medians))
    for repeat in zip(*latencies_by_rank, strict=True):
        others = repeat[:suspect] + repeat[suspect + 1 :]
        if repeat[suspect] <= (1 + LAG) * statistics.median(others):
            return None
    return suspect


def widened(tolerances: Mapping[str, float | None], rounding: Mapping[str, float]) -> dict[str, float | None]:
    """Return the tolerances, each raised above the rounding error that was measured for its tensor."""
    raised = dict(tolerances)
    for name, tolerance in tolerances.items():
        if tolerance:
            floor = min(_ROUNDING_MARGIN * rounding.get(name, 0), _WIDEST_TOLERANCE)
            raised[name] = max(tolerance, floor)
    return raised
