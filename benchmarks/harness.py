"""This module builds workloads in the benchmark's process, and times them fairly against their peers."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.planning.plan import make_plan
from parallel.mesh import Mesh
from results.store.records import Plan
from workloads.base import LoneRank, Shelf
from workloads.config import PointConfig
from workloads.registry import config_of
from workloads.spec import locate

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a sweep")
    return made


def plan(*overrides: str) -> Plan:
    composer = Composer()
    return make_plan(composer, read_request(composer, overrides, multirun=True))


def configs(*overrides: str) -> list[PointConfig[Any]]:
    return [config_of(point) for point in plan("baseline=false", *overrides).points if not point.skipped]


def build(config: PointConfig[Any], shelf: Shelf | None = None, mesh: type[Mesh] = Mesh) -> Any:
    """Build a workload as a rank would. For several ranks, a process group must stand in for the peers."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    rank = LoneRank(
        index=dist.get_rank(),
        world_size=config.n_gpus,
        device=DEVICE,
        dtype=getattr(torch, config.dtype),
        mesh=mesh(config.layout, DEVICE.type),
        control=dist.group.WORLD,
        shelf=shelf or Shelf(),
        directory=Path(tempfile.gettempdir()),
    )
    return locate(config.workload.target)(config, rank)


def race(runs: Mapping[str, Callable[[], object]], config: PointConfig[Any]) -> dict[str, float]:
    """Return the median seconds of each run. They take turns, so that a GPU that heats up slows all alike."""
    for run in runs.values():
        for _ in range(config.warmup_runs):
            _seconds(run)
    return _take_turns(runs, config.repeats)


def _take_turns(runs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            samples[name].append(_seconds(run))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def show(title: str, seconds: Mapping[str, float], notes: Mapping[str, str] | None = None) -> None:
    """Print each time, and its ratio to the first."""
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the CPU"
    print(f"{title}, on {name}, torch {torch.__version__}")
    first = next(iter(seconds.values()))
    width = max(map(len, seconds))
    for who, taken in seconds.items():
        print(f"  {who:{width}} {taken:9.4f} s {taken / first:7.3f}×  {(notes or {}).get(who, '')}".rstrip())
