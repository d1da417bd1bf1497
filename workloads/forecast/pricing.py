"""This module computes a point's latency in each case from its traces and its cluster."""

from functools import partial

from parallel.layout import Axis
from parallel.mesh import shape_of
from results.store.records import Cell
from workloads.forecast.cases import LONG_RUN, OVERLAP, SURE, Case
from workloads.forecast.links import Cluster, Cost
from workloads.forecast.simulation import Conditions, Price, simulate
from workloads.forecast.trace import Trace, Traced


def latency_s(traced: Traced, cluster: Cluster | None, case: Case = Case.LIKELY) -> float:
    """Return the simulated latency of one generation. `cluster` is None for a single rank."""
    price: Price = partial(cluster.cost, case=case) if cluster else _free
    # NCCL's kernel holds its multiprocessors from when a receive is posted, not from when bytes arrive.
    listening = 1 / (1 - OVERLAP[Case.LIKELY]) if traced.on_gpu and case == Case.WORST else 1.0
    conditions = Conditions(_paces(traced, cluster, case), case != Case.BEST, listening)
    return simulate(traced.traces, shape_of(traced.layout), price, conditions).latency_s


def latency_columns(traced: Traced, cluster: Cluster | None, least_range: float = 1.0) -> dict[str, Cell]:
    """Return a row's latency columns. The range reaches at least a factor of `least_range` either way."""
    shape, paces = shape_of(traced.layout), _paces(traced, cluster, Case.LIKELY)
    free = simulate(traced.traces, shape, _free, Conditions(paces))
    uneven = simulate(traced.traces, shape, _free, Conditions(paces, uneven=True))
    low, likely, high = (latency_s(traced, cluster, case) for case in Case)
    return {
        "forecast_latency_s": likely,
        "forecast_latency_low_s": min(low, likely / least_range),
        "forecast_latency_high_s": max(high, likely * least_range),
        "forecast_compute_s": free.latency_s,
        "forecast_comm_s": likely - free.latency_s,
        "forecast_wait_s": max(uneven.latency_s - free.latency_s, 0.0),
        "forecast_bubble_s": max(free.latency_s - free.busiest_s, 0.0) if Axis.PIPEFUSION in shape else 0.0,
    }


def compute_uncertainty(traced: Traced, cluster: Cluster) -> float:
    """Return how far a point's compute time may be off either way: 0.1 is ±10%."""
    best, worst = (max(_paces(traced, cluster, case)) for case in (Case.BEST, Case.WORST))
    return (worst - best) / (worst + best)


def _paces(traced: Traced, cluster: Cluster | None, case: Case) -> list[float]:
    """Return the factor on each rank's traced compute time."""
    learned = cluster.correction.computing if cluster else 1.0
    sustained = LONG_RUN[case] if traced.on_gpu else 1.0
    return [
        trace.pace[case] * _slowdown(trace, cluster, case) * learned * sustained for trace in traced.traces
    ]


def _slowdown(trace: Trace, cluster: Cluster | None, case: Case) -> float:
    """Return how much slower a rank computes in the cluster than where it was traced."""
    if trace.yardstick_s and cluster and cluster.calibration_s:
        return cluster.calibration_s[case] / trace.yardstick_s[Case.LIKELY]
    drift = trace.yardstick_s or SURE
    crowding = cluster.crowding if cluster else SURE
    return drift[case] / drift[Case.LIKELY] * crowding[case]


def _free(*_: object) -> Cost:
    return Cost()
