"""This module defines a forecast's best, likely and worst case, and the factors that each one assumes.

docs/forecast.md gives the source of each figure. The module imports no torch.
"""

import statistics
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from results.tables.stats import median_interval


class Case(IntEnum):
    BEST = 0
    LIKELY = 1
    WORST = 2


_Factor = Annotated[float, Meta(ge=0, le=1e6)]
Span = tuple[_Factor, _Factor, _Factor]  # a factor for each case
_Duration = Annotated[float, Meta(gt=0, le=1e6)]
Timings = tuple[_Duration, _Duration, _Duration]  # seconds for each case

SURE: Span = (1.0, 1.0, 1.0)
# The largest error in interpolating a message size that was left out of the published H100 timings.
PUBLISHED: Span = (1 / 1.25, 1.0, 1.25)
# How far NCCL's own planning constants for NVLink were from its measured times.
PLANNED: Span = (1 / 1.22, 1.0, 1 / 0.7)
# The share of a background transfer's time that concurrent computation loses, from benchmarks/overlap.py.
OVERLAP: Span = (0.0, 0.33, 1.0)
# A trace times only a few steps, and a GPU's clock speed changes under a sustained load.
LONG_RUN: Span = (1 / 1.08, 1.0, 1.08)


def timings_of(samples: Sequence[float]) -> Timings:
    """Return the median of the samples, between the two ends of its confidence interval."""
    low, high = median_interval(samples)
    return low, statistics.median(samples), high


def span_of(samples: Sequence[float]) -> Span:
    """Return the samples' confidence interval as factors of their median."""
    low, middle, high = timings_of(samples)
    return (max(low, 0) / middle, 1.0, high / middle) if middle > 0 else SURE
