"""The best, the likely and the worst case, and what each assumes where no probe has measured. No torch.

docs/forecast.md gives the source of each figure.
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
_Took = Annotated[float, Meta(gt=0, le=1e6)]
Timings = tuple[_Took, _Took, _Took]  # seconds for each

SURE: Span = (1.0, 1.0, 1.0)
PUBLISHED: Span = (1 / 1.25, 1.0, 1.25)  # the largest miss of a size that was left out of the H100's curves
PLANNED: Span = (1 / 1.22, 1.0, 1 / 0.7)  # how far NCCL's constants for NVLink were from its measured times
# The share of a background transfer's time that the computing beside it loses: `benchmarks/overlap.py`.
OVERLAP: Span = (0.0, 0.33, 1.0)
# A trace times a few steps, and a GPU's clock follows its load. docs/forecast.md has the measured misses.
LONG_RUN: Span = (1 / 1.08, 1.0, 1.08)


def timings_of(samples: Sequence[float]) -> Timings:
    """The median, between the ends of the interval that a measured row would give it."""
    low, high = median_interval(samples)
    return low, statistics.median(samples), high


def span_of(samples: Sequence[float]) -> Span:
    """`timings_of`, over the median."""
    low, middle, high = timings_of(samples)
    return (max(low, 0) / middle, 1.0, high / middle) if middle > 0 else SURE
