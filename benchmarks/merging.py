"""Merging a sweep of 8-rank points, and keeping its CSV current while their records arrive.

python -m benchmarks.merging 1000 10000
"""

import io
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from rich.console import Console
from safetensors.numpy import save_file

from launcher.monitor.progress import Monitor
from results.store.folder import SweepFolder
from results.store.records import Cell, Plan, Point, RankRecord, Status
from results.tables.merge import Merge


def made_up_point(number: int) -> Point:
    ranks = 8 if number else 1
    labels: dict[str, Cell] = {"workload": "diffusion", "n_gpus": ranks, "seed": number}
    return Point(str(number), {"n_gpus": ranks}, labels, baseline="0", tolerances={"output": 1e-4})


def finish(folder: SweepFolder, point: Point) -> None:
    for rank in range(point.n_gpus):
        record = RankRecord(rank, "host", 0.0, Status.OK, device="gpu", latencies_s=[1.0, 1.1, 1.2, 1.3, 1.4])
        folder.write_record(point.id, record)
    save_file({"output": np.ones((1, 4, 32, 32), np.float32)}, folder.output(point.id))


def measure(path: Path, size: int) -> None:
    folder = SweepFolder.create(path, Plan([made_up_point(number) for number in range(size)], [], [], ""))
    monitor, following = Monitor(folder, Console(file=io.StringIO())), 0.0
    monitor.watch(point.id for point in folder.plan.points)
    for point in folder.plan.points:
        finish(folder, point)
        start = time.perf_counter()
        monitor.poll()
        following += time.perf_counter() - start

    start = time.perf_counter()
    Merge(SweepFolder(path)).write()
    merging = time.perf_counter() - start
    tracemalloc.start()  # apart, as it slows the merge
    Merge(SweepFolder(path)).write()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{size} points: merged in {merging:.1f} s, {peak / 1e6:.0f} MB; kept current for {following:.1f} s"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["1000", "10000"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), int(argument))
