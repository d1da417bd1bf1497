"""The latency of a point and how sure it is."""

import math
import statistics
from collections.abc import Mapping, Sequence

CONFIDENCE = 0.9
NOISE = 0.1  # an interval wider than this share of its median is noisy
LAG = 0.1  # how far a rank must trail the others to be a straggler


def slowest(latencies_by_rank: Sequence[Sequence[float]]) -> list[float]:
    """A repeat lasts as long as its slowest rank."""
    return [max(repeat) for repeat in zip(*latencies_by_rank, strict=True)]


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median with probability `CONFIDENCE`.

    It assumes no distribution. Fewer than five samples cannot reach that probability, and give their range.
    """
    ordered, n = sorted(samples), len(samples)
    trim, tail = 0, 1  # `tail` of 2**n outcomes leave at most `trim` samples below the median
    while 2 * (wider := tail + math.comb(n, trim + 1)) / 2**n <= 1 - CONFIDENCE:
        trim, tail = trim + 1, wider
    return ordered[trim], ordered[-1 - trim]


def straggler(latencies_by_rank: Sequence[Sequence[float]]) -> int | None:
    """The rank that trails the median of the others by `LAG` in every one of three or more repeats."""
    if len(latencies_by_rank) < 2 or len(latencies_by_rank[0]) < 3:
        return None
    last = max(range(len(latencies_by_rank)), key=lambda rank: statistics.median(latencies_by_rank[rank]))
    for repeat in zip(*latencies_by_rank, strict=True):
        if repeat[last] <= (1 + LAG) * statistics.median(repeat[:last] + repeat[last + 1 :]):
            return None
    return last


# docs/results.md says how these two were chosen.
_ROUNDING_MARGIN = 2
_WIDEST = 0.25


def widened(tolerances: Mapping[str, float | None], rounding: Mapping[str, float]) -> dict[str, float | None]:
    """Return the tolerances, each raised to clear the rounding that was measured for its tensor."""
    return {
        name: tolerance and max(tolerance, min(_ROUNDING_MARGIN * rounding.get(name, 0), _WIDEST))
        for name, tolerance in tolerances.items()
    }
