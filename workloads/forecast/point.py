"""A forecast point, from its traces to its record."""

import time
from dataclasses import replace

import psutil
import torch

from parallel.layout import Axis, Layout, ranks_per_node
from parallel.mesh import Mesh, shape_of
from results.store.folder import SweepFolder
from results.store.records import Cell, Point, RankRecord, Status
from workloads.base import Rank, Shelf
from workloads.forecast.links import Cluster, Cost, link_from, site_key, stored_sites
from workloads.forecast.simulation import simulate
from workloads.forecast.spec import ForecastSchema
from workloads.forecast.tracing import Role, trace_ranks
from workloads.registry import config_of
from workloads.runtime import machine

_GIB = 2**30


def forecast_point(
    folder: SweepFolder, point: Point, record: RankRecord, place: machine.Place, shelf: Shelf
) -> RankRecord:
    config, device = config_of(point), place.device
    site = ForecastSchema.of(config.launcher)
    own = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    capacity = int(site.card_gib * _GIB) if site.card_gib else own
    # In place, for the record of a point that runs out of memory.
    record.columns |= {"forecast_card_bytes": capacity, "forecast_fits": False if capacity <= own else None}

    # Layouts of one work have many blocks of the same shape, and compiling is most of the time.
    work = {key: value for key, value in config.items() if key not in ("launcher", "parallel", "n_gpus")}
    shelf.get("compiled", repr(work), machine.forget_compiled)
    # Points that differ in their links or GPU memory, or in how they decode, are priced from the same traces.
    traced: dict[str, list[Role]] = shelf.get("roles", None, dict)
    if (key := repr([work, replace(config.layout, vae=False)])) not in traced:
        mesh, dtype = Mesh(Layout(), device.type), getattr(torch, config.dtype)
        alone = Rank(0, 1, device, dtype, mesh, place.control, shelf, folder.point_dir(point.id))
        traced[key] = trace_ranks(config, alone)
    roles = traced[key]

    traces, shape = [role.trace for role in roles], shape_of(config.layout)
    distinct = {id(role): role for role in roles}.values()
    free = priced = simulate(traces, shape, lambda *_: Cost())
    link, nodes = None, 1
    if point.n_gpus > 1:
        cluster = _cluster(folder, point)
        priced, link = simulate(traces, shape, cluster.cost), cluster.name(point.n_gpus)
        nodes = point.n_gpus // cluster.ranks_per_node
    peak = max(role.peak_memory_bytes or 0 for role in distinct) or None
    columns: dict[str, Cell] = {
        "forecast_latency_s": priced.latency_s,
        "forecast_compute_s": free.latency_s,
        "forecast_comm_s": priced.latency_s - free.latency_s,
        "forecast_bubble_s": max(free.latency_s - free.busiest_s, 0.0) if Axis.PIPEFUSION in shape else 0.0,
        "forecast_peak_memory_bytes": peak,
        "forecast_sent_bytes": max(role.trace.sent_bytes for role in distinct),
        "forecast_fits": peak + site.headroom_gib * _GIB <= capacity if peak else None,
        "forecast_link": link,
        "forecast_nodes": nodes,
        "forecast_roles": len(distinct),
    }
    return replace(
        record, status=Status.OK, columns=record.columns | columns | roles[0].columns, ended=time.time()
    )


def _cluster(folder: SweepFolder, point: Point) -> Cluster:
    stored = stored_sites(folder)[site_key(config_of(point))]
    per_node = ranks_per_node(point.n_gpus, stored["gpus_per_node"])
    return Cluster(link_from(stored["link"]), link_from(stored["network"]), per_node)
