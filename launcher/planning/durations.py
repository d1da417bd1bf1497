"""This module estimates, before a sweep starts, how long its points will run and what they will cost."""

import math
from collections.abc import Iterable, Sequence

from parallel.layout import ranks_per_node
from results import units
from results.store.records import Point
from workloads.registry import config_of, spec_of

_H100_FLOPS = 450e12  # what full-size models reach; see docs/performance.md
_USUAL_START_S = 30  # to load and compile
_SLOW_START_S = 300


def timeout_warnings(points: Iterable[Point]) -> list[str]:
    """Return a warning if some points will probably run for longer than their `timeout`."""
    too_long = {}
    for point in points:
        seconds = _run_seconds(point)
        if seconds > point.config["timeout"]:
            too_long[point.id] = seconds
    if not too_long:
        return []
    longest = max(too_long, key=too_long.__getitem__)
    enough = math.ceil(1.5 * (too_long[longest] + _SLOW_START_S) / 600) * 600
    return [
        f"{units.listed(list(too_long), 3)} will probably outlast timeout: the runs of {longest} take about "
        f"{too_long[longest]:,.0f} s on an H100. Set timeout={enough}, or lower repeats or workload.steps"
    ]


def cost_estimate(points: Sequence[Point]) -> list[str]:
    """Return sentences that estimate the GPU-hours of running these points, and say what that rests on."""
    on_gpus = [point for point in points if point.config["device"] != "cpu"]
    if not on_gpus:
        return ["Estimate: no GPU-hours, because no point to run uses a GPU."]
    estimated_s, limit_s, unknown = 0.0, 0.0, 0
    for point in on_gpus:
        gpus, timeout, seconds = _gpus_held(point), point.config["timeout"], _run_seconds(point)
        limit_s += gpus * timeout
        if seconds:
            estimated_s += gpus * min(_USUAL_START_S + seconds, timeout)
        else:
            unknown += 1

    if unknown == len(on_gpus):
        return [
            f"Estimate: at most {_hours(limit_s)} GPU-hours, if every point runs until its timeout.",
            "How long these points take is not known until they have run.",
        ]
    sentences = [
        f"Estimate: about {_hours(estimated_s)} GPU-hours, "
        f"and at most {_hours(limit_s)} if every point runs until its timeout.",
        f"The estimate assumes that each GPU computes at {_H100_FLOPS / 1e12:.0f} TFLOP/s, as an H100 does, "
        f"that layouts scale perfectly, and that each point takes {_USUAL_START_S} s to load and compile.",
    ]
    if unknown:
        sentences.append(f"The first figure leaves out {units.counted(unknown, 'point')} of unknown length.")
    return sentences


def _run_seconds(point: Point) -> float:
    """Return the time of all of a point's runs if they scale perfectly, or 0 if that is unknown."""
    if point.forecast:
        return 0
    config, spec = config_of(point), spec_of(point.config)
    flops = spec.flops(config)
    if not flops:
        return 0
    runs = config.warmup_runs + config.repeats + spec.runs_untimed(config)
    return float(flops * runs / point.n_gpus / _H100_FLOPS)


def _gpus_held(point: Point) -> int:
    launcher = point.config["launcher"]
    if not launcher.get("whole_nodes"):
        return point.processes
    nodes = point.n_gpus // ranks_per_node(point.n_gpus, launcher["gpus_per_node"])
    return int(nodes * launcher["gpus_per_node"])


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
