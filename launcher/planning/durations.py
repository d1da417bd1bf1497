"""Warns, before a sweep starts, of points that will outlast their `timeout`."""

import math
from collections.abc import Iterable

from results import units
from results.store.records import Point
from workloads.registry import config_of, spec_of

_FLOPS = 450e12  # what full-size models reach on an H100; see docs/performance.md
_START_S = 300  # to load and compile


def timeout_warnings(points: Iterable[Point]) -> list[str]:
    needs = {point.id: need for point in points if (need := _seconds(point)) > config_of(point).timeout}
    if not needs:
        return []
    longest = max(needs, key=needs.__getitem__)
    enough = math.ceil(1.5 * (needs[longest] + _START_S) / 600) * 600
    return [
        f"{units.listed(list(needs), 3)} will probably outlast timeout: the runs of {longest} take about "
        f"{needs[longest]:,.0f} s on an H100. Set timeout={enough}, or lower repeats or workload.steps"
    ]


def _seconds(point: Point) -> float:
    """The time of all its runs, if they scale perfectly. A forecast runs only a few steps."""
    config = config_of(point)
    if not point.traits.measured or not (flops := spec_of(config).flops(config)):
        return 0
    runs = config.warmup_runs + config.repeats + spec_of(config).runs_untimed(config)
    return float(flops * runs / point.n_gpus / _FLOPS)
