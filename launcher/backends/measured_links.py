"""This module reads the speed of links from a probe sweep, and runs such a sweep if the user has none."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.backends import local
from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.monitor.progress import Monitor
from launcher.planning import jobs
from launcher.planning.plan import make_plan
from results.columns import Row
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import RankRecord
from results.store.state import read_state
from results.tables.rows import number
from workloads.config import PointConfig
from workloads.forecast.cases import PUBLISHED, Case, Span, Timings
from workloads.forecast.links import PROFILES, Curve, Measured
from workloads.registry import config_of
from workloads.spec import BadInput

_MESSAGE_BYTES = [1 << 10, 1 << 15, 1 << 18, 1 << 20, 1 << 22, 1 << 24]
_CPU_MESSAGE_BYTES = [1 << 12, 1 << 18, 1 << 21]  # CPU ranks run small models, and gloo is slow to time
_LIST_GPUS = (
    "from torch import cuda\nfor n in range(cuda.device_count()): print('gpu', cuda.get_device_name(n))"
)


@dataclass(frozen=True)
class Probe:
    """A Probe holds the links that a probe sweep measured, within a node and between nodes."""

    within: Measured | None
    between: Measured | None
    per_node: int | None  # the ranks on each node, in the points that crossed nodes


def read(key: str, path: str, directory: str) -> Probe:
    """Read the probe sweep at `path`, which the config key `key` names relative to `directory`."""
    folder = SweepFolder(Path(directory, Path(path).expanduser()))
    if not folder.plan_file.exists():
        raise BadInput(f"{key}={path} is neither a sweep folder nor one of: {', '.join(PROFILES)}")
    try:
        return _read(folder, path)
    except (BadInput, FolderError) as error:
        raise BadInput(f"{key}={path}: {error}") from None


def measure(forecast: SweepFolder, config: PointConfig[Any]) -> Measured:
    """Measure this machine's links on groups of 2, 4, 8, ... ranks, with a device for each rank."""
    largest = max(point.n_gpus for point in forecast.plan.points if not point.skipped)
    most = min(devices(config.device, config.threads), largest)
    sizes = sorted({most, *(2**power for power in range(1, most.bit_length()))})
    lines = [f"n_gpus={','.join(map(str, sizes))}", f"launcher.max_ranks={most}"]
    lines += [
        "workload=probe",
        "workload.links_only=true",
        "workload.for_forecast=true",
        "workload.iterations=50",
    ]
    lines += [f"workload.message_bytes={_MESSAGE_BYTES if gpu_names(config.device) else _CPU_MESSAGE_BYTES}"]
    composer = Composer()
    plan = make_plan(composer, read_request(composer, lines, multirun=True))
    same = {key: config[key] for key in ("device", "threads", "env")}
    points = [replace(point, config=point.config | same) for point in plan.points]
    path = forecast.probe_dir
    shutil.rmtree(path, ignore_errors=True)  # an interrupted launcher may have left one
    folder = SweepFolder.create(path, replace(plan, points=points))
    folder.cancel_request = forecast.cancel_request
    with Monitor(folder) as monitor:
        local.run(monitor, jobs.group(points, isolate=False))
    try:
        link = _read(folder, "this machine").within
    except BadInput as error:
        raise BadInput(f"this machine's links could not be measured ({error}); see {path}") from None
    assert link is not None
    return link


def devices(device: str, threads: int) -> int:
    """Return how many ranks this machine can run without two of them sharing a device."""
    return len(gpu_names(device)) or len(os.sched_getaffinity(0)) // threads


@cache
def gpu_names(device: str) -> list[str]:
    """Return the names of the GPUs that ranks would find. A child process asks, so torch stays unloaded."""
    if device == "cpu" or not local.has_gpu_driver():
        return []
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    return [line.removeprefix("gpu ") for line in done.stdout.splitlines() if line.startswith("gpu ")]


def _read(folder: SweepFolder, name: str) -> Probe:
    probes = [point for point in folder.plan.points if point.traits.checks_table == "probe"]
    if not probes:
        raise BadInput("it is not a probe sweep; make one with workload=probe n_gpus=2,4,8")
    usable, settings = [], set()
    for point in probes:
        state = read_state(folder, point)
        if point.n_gpus > 1 and state.status == "ok" and not any(record.shared for record in state.records):
            usable.append(state.records)
            settings.add(json.dumps([config_of(point).env, state.records[0].device], sort_keys=True))
    if len(settings) > 1:
        raise BadInput(
            "its points differ in env or device; probe with the one setting that you will run with"
        )

    on_one_node = [records for records in usable if _nodes(records) == 1]
    across_nodes = [records for records in usable if _nodes(records) > 1]
    within = between = None
    if curves := _curves(on_one_node):
        within = Measured(name, curves, _crowding(on_one_node), _calibration_s(on_one_node))
    # Across nodes, collectives use both the link and the network. Only sends time the network alone.
    if curves := _curves(across_nodes, "send"):
        between = Measured(name, curves, {}, {})
    if not (within or between):
        raise BadInput("it has no ok point of two or more ranks with a device each, so no link was timed")
    per_node = max((len(records) // _nodes(records) for records in across_nodes), default=None)
    if within is None and per_node != 1:
        raise BadInput(f"it timed no link within a node; add a point with n_gpus={per_node}")
    return Probe(within, between, per_node)


def _nodes(records: list[RankRecord]) -> int:
    return len({record.host for record in records})


def _curves(points: list[list[RankRecord]], only: str | None = None) -> list[Curve]:
    """Return a curve of time against message size for each collective and group size that was timed."""
    timed: dict[tuple[str, int, int], dict[int, Row]] = defaultdict(dict)
    for records in points:
        for row in records[0].tables.get("probe", []):
            kind = str(row["check"]).removesuffix("_receive")
            if row["section"] == "links" and row["status"] == "pass" and only in (None, kind):
                ranks = 2 if kind == "send" and not only else int(row.get("group_ranks") or len(records))
                sent = round(number(row, "bytes_per_s") * number(row, "latency_s"))
                timed[kind, ranks, max(len(records) // ranks, 1)][sent] = row
    curves = []
    for (kind, ranks, groups), by_size in timed.items():
        rows = [by_size[sent] for sent in sorted(by_size)]
        seconds = [float(row.get("blocking_s") or row["latency_s"] or 0) for row in rows]
        drag_s = [float(row.get("overlapped_s") or 0) for row in rows]
        if kind == "shift":  # a ring is still computing when it arrives, so no rank has to be woken
            flights = (number(row, "latency_s") + drag for row, drag in zip(rows, drag_s, strict=True))
            seconds = list(map(min, seconds, flights))
        spans = _span(rows, "blocking"), _span(rows, "overlapped")
        curves.append(Curve(kind, ranks, sorted(by_size), rising(seconds), rising(drag_s), *spans, groups))
    return curves


def _span(rows: list[Row], figure: str) -> Span:
    """Return a timing's low, central and high value as ratios, taking the median over message sizes.

    The range is never narrower than that of a published curve.
    """
    timed = [row for row in rows if number(row, f"{figure}_s") > 0 and number(row, f"{figure}_high_s") > 0]

    def median_ratio(end: str) -> float:
        ratios = [number(row, f"{figure}_{end}_s") / number(row, f"{figure}_s") for row in timed]
        return statistics.median(ratios or [1])

    low = min(median_ratio("low"), PUBLISHED[Case.BEST])
    high = max(median_ratio("high"), PUBLISHED[Case.WORST])
    return low, 1.0, high


def _crowding(points: list[list[RankRecord]]) -> dict[int, Span]:
    """Return, by number of ranks, how much slower a rank computes when all of them compute at once."""

    def span(row: Row) -> Span:
        def over(together: str, alone: str) -> float:
            return number(row, f"together{together}_s") / number(row, f"alone{alone}_s")

        return over("_low", "_high"), over("", ""), over("_high", "_low")

    return {ranks: span(row) for ranks, row in _crowding_rows(points).items()}


def _calibration_s(points: list[list[RankRecord]]) -> dict[int, Timings]:
    """Return, by number of CPU ranks, the time of the probe's calibration task when all ranks run it."""
    on_cpus = [records for records in points if str(records[0].device).startswith("cpu")]
    return {
        ranks: (number(row, "together_low_s"), number(row, "together_s"), number(row, "together_high_s"))
        for ranks, row in _crowding_rows(on_cpus).items()
    }


def _crowding_rows(points: list[list[RankRecord]]) -> dict[int, Row]:
    rows = ((len(records), row) for records in points for row in records[0].tables.get("probe", []))
    return {ranks: row for ranks, row in rows if number(row, "alone_low_s") > 0}


def rising(timings: list[float]) -> list[float]:
    """Smooth timings so that they never fall as the message grows.

    A larger message cannot be faster, so neighbours that say otherwise are noise, and get their mean.
    """
    pools: list[list[float]] = []
    for timing in timings:
        pools.append([timing])
        while len(pools) > 1 and statistics.mean(pools[-2]) > statistics.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.mean(pool) for pool in pools for _ in pool]
