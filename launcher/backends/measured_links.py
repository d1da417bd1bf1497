"""Links as a probe sweep measured them: one of the user's own, or one run here for the purpose."""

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
    within: Measured | None
    between: Measured | None
    per_node: int | None  # of the points that crossed nodes


def read(key: str, path: str, directory: str) -> Probe:
    """A relative `path` starts at `directory`."""
    folder = SweepFolder(Path(directory, Path(path).expanduser()))
    if not folder.plan_file.exists():
        raise BadInput(f"{key}={path} is neither a sweep folder nor one of: {', '.join(PROFILES)}")
    try:
        return _read(folder, path)
    except (BadInput, FolderError) as error:
        raise BadInput(f"{key}={path}: {error}") from None


def measure(forecast: SweepFolder, config: PointConfig[Any]) -> Measured:
    """Probes groups of 2, 4, 8, ... ranks, as far as each can have a device of its own."""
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
    shutil.rmtree(path := forecast.probe_dir, ignore_errors=True)  # what an interrupted launcher left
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
    """How many ranks this machine can run without sharing."""
    return len(gpu_names(device)) or len(os.sched_getaffinity(0)) // threads


@cache
def gpu_names(device: str) -> list[str]:
    """Of the GPUs that ranks would find. torch is asked in a process of its own."""
    if device == "cpu" or not local.has_gpu_driver():
        return []
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    return [line.removeprefix("gpu ") for line in done.stdout.splitlines() if line.startswith("gpu ")]


def _read(folder: SweepFolder, name: str) -> Probe:
    probes = [point for point in folder.plan.points if point.traits.checks_table == "probe"]
    if not probes:
        raise BadInput("it is no probe sweep; make one with workload=probe n_gpus=2,4,8")
    states = [(point, read_state(folder, point)) for point in probes if point.n_gpus > 1]
    usable = [(p, s.records) for p, s in states if s.status == "ok" and not any(r.shared for r in s.records)]
    if len({json.dumps([config_of(p).env, records[0].device], sort_keys=True) for p, records in usable}) > 1:
        raise BadInput(
            "its points differ in env or device; probe with the one setting that you will run with"
        )

    within = [records for _, records in usable if _nodes(records) == 1]
    between = [records for _, records in usable if _nodes(records) > 1]
    # Across nodes the collectives mix the link with the network. Sends cross it alone.
    links = [
        Measured(name, curves, _crowding(filled), _yardstick_s(filled)) if curves else None
        for curves, filled in ((_curves(within), within), (_curves(between, "send"), []))
    ]
    if not any(links):
        raise BadInput("it has no ok point of two or more ranks with a device each, so no link was timed")
    per_node = max((len(records) // _nodes(records) for records in between), default=None)
    if links[0] is None and per_node != 1:
        raise BadInput(f"it timed no link within a node; add a point with n_gpus={per_node}")
    return Probe(links[0], links[1], per_node)


def _nodes(records: list[RankRecord]) -> int:
    return len({record.host for record in records})


def _curves(points: list[list[RankRecord]], only: str | None = None) -> list[Curve]:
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
    """A figure's interval over its value, at the median size, and no surer than a published curve."""
    timed = [row for row in rows if number(row, f"{figure}_s") > 0 and number(row, f"{figure}_high_s") > 0]
    low, high = (
        statistics.median(
            [number(row, f"{figure}_{end}_s") / number(row, f"{figure}_s") for row in timed] or [1]
        )
        for end in ("low", "high")
    )
    return min(low, PUBLISHED[Case.BEST]), 1.0, max(high, PUBLISHED[Case.WORST])


def _crowding(points: list[list[RankRecord]]) -> dict[int, Span]:
    def span(row: Row) -> Span:
        def over(together: str, alone: str) -> float:
            return number(row, f"together{together}_s") / number(row, f"alone{alone}_s")

        return over("_low", "_high"), over("", ""), over("_high", "_low")

    return {ranks: span(row) for ranks, row in _crowding_rows(points).items()}


def _yardstick_s(points: list[list[RankRecord]]) -> dict[int, Timings]:
    on_cpus = [records for records in points if str(records[0].device).startswith("cpu")]
    return {
        ranks: (number(row, "together_low_s"), number(row, "together_s"), number(row, "together_high_s"))
        for ranks, row in _crowding_rows(on_cpus).items()
    }


def _crowding_rows(points: list[list[RankRecord]]) -> dict[int, Row]:
    rows = ((len(records), row) for records in points for row in records[0].tables.get("probe", []))
    return {ranks: row for ranks, row in rows if number(row, "alone_low_s") > 0}


def rising(timings: list[float]) -> list[float]:
    """Smooth timings so that they never fall.

    More bytes take no less time, so timings that say otherwise are noise, and share their mean.
    """
    pools: list[list[float]] = []
    for timing in timings:
        pools.append([timing])
        while len(pools) > 1 and statistics.mean(pools[-2]) > statistics.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.mean(pool) for pool in pools for _ in pool]
