"""This module runs one point of a forecast: it traces the ranks, simulates them and fills the record."""

import os
import time
from dataclasses import replace
from typing import Any

import psutil
import torch

from parallel.layout import Layout
from parallel.mesh import Mesh
from results.store.folder import SweepFolder
from results.store.records import Cell, Point, RankRecord, Status
from workloads.base import Rank, Shelf
from workloads.config import PointConfig
from workloads.forecast import learning, overhead
from workloads.forecast.cases import Case
from workloads.forecast.links import Cluster, Measured, site_key, stored_sites
from workloads.forecast.pricing import latency_columns
from workloads.forecast.spec import ForecastSchema
from workloads.forecast.trace import Traced
from workloads.forecast.tracing import Role, trace_ranks
from workloads.registry import config_of
from workloads.runtime import machine

_GIB = 2**30
_FRAGMENTATION = _GIB  # an allowance, not a measurement
_CROWDED = 1.5  # halfway to two ranks on one core


def forecast_point(
    folder: SweepFolder, point: Point, record: RankRecord, place: machine.Place, shelf: Shelf
) -> RankRecord:
    config, device = config_of(point), place.device
    site = ForecastSchema.of(config.launcher)
    device_bytes = (
        torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    )
    capacity = int(site.card_gib * _GIB) if site.card_gib else device_bytes
    # The record is changed in place, so that it has these columns if the point runs out of memory.
    fits_after_oom = False if capacity <= device_bytes else None
    record.columns |= {"forecast_card_bytes": capacity, "forecast_fits": fits_after_oom}

    # The layouts of one task share many compiled blocks, and compiling takes most of a forecast's time.
    task = {key: value for key, value in config.items() if key not in ("launcher", "parallel", "n_gpus")}
    shelf.get("compiled", repr(task), machine.forget_compiled)
    # Points that differ in their links or GPU memory, or in how they decode, are priced from the same traces.
    known: dict[str, list[Role]] = shelf.get("roles", None, dict)
    key = repr([task, replace(config.layout, vae=False)])
    if key not in known:
        mesh, dtype = Mesh(Layout(), device.type), getattr(torch, config.dtype)
        alone = Rank(0, 1, device, dtype, mesh, place.control, shelf, folder.point_dir(point.id))
        known[key] = trace_ranks(config, alone)
    roles = known[key]

    traced = Traced(config.layout, [role.trace for role in roles], device.type == "cuda")
    traced.write(folder, point.id)
    cluster = Cluster.of(config, stored_sites(folder)) if point.n_gpus > 1 else None
    peak = max(role.peak_memory_bytes or 0 for role in roles) or None
    outside = overhead.outside_allocator(traced, cluster)
    headroom = (outside or 0) + _FRAGMENTATION if site.headroom_gib is None else int(site.headroom_gib * _GIB)
    learned = learning.nearest(folder, site_key(config), point.n_gpus)
    latency = learned.columns(traced, cluster) if learned and cluster else latency_columns(traced, cluster)
    columns: dict[str, Cell] = {
        **latency,
        "forecast_peak_memory_bytes": peak,
        "forecast_overhead_bytes": outside,
        "forecast_headroom_bytes": headroom,
        "forecast_fits": peak + headroom <= capacity if peak else None,
        "forecast_sent_bytes": max(trace.sent_bytes for trace in traced.roles),
        "forecast_traffic": traced.traffic,
        "forecast_link": cluster.name(point.n_gpus) if cluster else None,
        "forecast_nodes": point.n_gpus // cluster.ranks_per_node if cluster else 1,
        "forecast_roles": len(traced.roles),
    }
    return replace(
        record,
        status=Status.OK,
        reason=_crowding_warning(config, cluster) if cluster and not traced.on_gpu else "",
        columns=record.columns | columns | roles[0].columns,
        ended=time.time(),
    )


def _crowding_warning(config: PointConfig[Any], cluster: Cluster) -> str:
    """Return a warning if CPU ranks on a probed link compete for cores, and otherwise an empty string."""
    if not (isinstance(cluster.link, Measured) and cluster.link.crowding):
        return ""
    crowding = cluster.crowding[Case.LIKELY]
    if crowding > _CROWDED:
        return (
            f"the probe's ranks took {crowding:.1f}× as long to compute as one rank alone, "
            "so another process may have used the cores"
        )
    cores = len(os.sched_getaffinity(0))
    if cluster.ranks_per_node * config.threads >= cores:
        return f"the ranks fill all {cores} cores and leave none to gloo's threads, so real times are erratic"
    return ""
