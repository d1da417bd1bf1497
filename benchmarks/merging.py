"""This benchmark times keeping a large sweep's CSV files current, and then `status` and `report` on it.

python -m benchmarks.merging 1000 10000

The plan is a real one: every layout of 8 ranks, decoded, for as many seeds as it takes. The records, outputs
and pictures are made up, and one point in fifty fails.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console
from safetensors.numpy import save_file

from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.monitor.progress import Monitor
from launcher.monitor.terminal import Terminal
from launcher.planning.plan import make_plan
from results.store.folder import SweepFolder
from results.store.records import Ending, Plan, Point, RankRecord, Status

GRID = ["parallel=all", "n_gpus=8", "workload.decode=true", "workload.height=256"]
_VERSIONS = dict.fromkeys(("python", "system", "torch", "diffusers", "transformers", "cuda", "nccl"), "1.2.3")


def large_plan(size: int, grid: list[str] = GRID) -> Plan:
    """Return a plan of `size` points, which repeats the points of the grid with as many seeds as it takes."""
    composer = Composer()
    plan = make_plan(composer, read_request(composer, grid, multirun=True), grid)

    def points() -> Iterator[Point]:
        for seed in count():
            for point in (point for point in plan.points if not point.skipped):
                seeded = {"seed": seed}
                yield replace(
                    point,
                    id=f"{seed}{point.id}",
                    baseline=f"{seed}{point.baseline}",
                    reference=f"{seed}{point.reference}",
                    config=point.config | seeded,
                    labels=point.labels | seeded,
                )

    return replace(plan, points=list(islice(points(), size)), swept=["seed"])


def finish(folder: SweepFolder, point: Point, random: np.random.Generator) -> None:
    """Write the made-up records, output and picture of one point."""
    directory = folder.point_dir(point.id)
    directory.mkdir()
    if point.n_gpus > 1 and random.random() < 0.02:
        for rank in range(point.n_gpus):
            folder.log(point.id, rank).write_text('  File "denoise.py", line 1, in <module>\n' * 200)
        folder.write_ending(point.id, Ending(Status.FAILED, "rank 3: RuntimeError: made up"))
        return
    save_file({name: np.ones((1, 4, 32, 32), "f4") for name in point.tolerances}, folder.output(point.id))
    picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype="u1")).resize((256, 256))
    picture.save(directory / "image.png", compress_level=1)
    record = RankRecord(0, "host", time.time(), Status.OK, device="gpu", environment=_VERSIONS)
    record.columns = {"image": f"points/{point.id}/image.png", "samples_per_s": 1.0, "tflops": 400.0}
    record.peak_memory_bytes = record.sent_bytes = record.weight_bytes = 10**9
    record.code = {"shardsweep": "0123456789ab"}
    seconds = random.uniform(1, 2) / point.n_gpus
    for record.rank in range(point.n_gpus):
        record.latencies_s = (seconds * random.uniform(1, 1.02, 5)).tolist()
        folder.write_record(point.id, record)


def follow(folder: SweepFolder) -> float:
    """Finish every point, and return the seconds that a launcher spends on following them."""
    random, seconds = np.random.default_rng(0), 0.0
    with Monitor(folder, Terminal(Console(file=io.StringIO()))) as monitor:
        monitor.watch(point.id for point in folder.plan.points)
        for point in folder.plan.points:
            finish(folder, point, random)
            start = time.perf_counter()
            monitor.poll()
            seconds += time.perf_counter() - start
    return seconds


def command(verb: str, folder: SweepFolder) -> str:
    """Run a verb on the folder, and return the time and memory that it takes and how much it prints."""
    start, words = time.perf_counter(), [sys.executable, "-m", "launcher", verb, str(folder.path)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        lines = sum(1 for _ in process.stdout or ())
        _, _, usage = os.wait4(process.pid, 0)
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1e3:.0f} MB, {lines} lines"


def measure(path: Path, size: int) -> None:
    folder = SweepFolder.create(path, large_plan(size))
    print(f"{size} points\n  keeping the CSV current: {follow(folder):.1f} s", flush=True)
    print(f"  status: {command('status', folder)}", flush=True)
    print(f"  report: {command('report', folder)}")
    print(f"  report.html: {(path / 'report.html').stat().st_size / 1e6:.1f} MB", flush=True)
    folder.memo_file.unlink(missing_ok=True)
    print(f"  status, with every output and picture to check: {command('status', folder)}")


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["1000", "10000"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), int(argument))
