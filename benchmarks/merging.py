"""This benchmark gives the CPU time of each verb and Python function on a small and a large sweep folder.

python -m benchmarks.merging [POINTS ...] [--only NAME ...] [--keep DIR]

The plan is a real one: every layout of 8 ranks, decoded, for as many seeds as it takes. The records, outputs
and 32-pixel pictures are made up, and one point in fifty fails. With `--keep`, the folders stay in DIR, and a
later run reuses them.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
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
    save_file({name: np.ones((1, 4, 4, 4), "f4") for name in point.tolerances}, folder.output(point.id))
    picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype="u1")).resize((32, 32))
    picture.save(directory / "image.png", compress_level=1)
    record = RankRecord(0, "host", time.time(), Status.OK, device="gpu", environment=_VERSIONS)
    record.columns = {"image": f"points/{point.id}/image.png", "samples_per_s": 1.0, "tflops": 400.0}
    record.peak_memory_bytes = record.sent_bytes = record.weight_bytes = 10**9
    record.code = {"shardsweep": "0123456789ab"}
    seconds = random.uniform(1, 2) / point.n_gpus
    for record.rank in range(point.n_gpus):
        record.latencies_s = (seconds * random.uniform(1, 1.02, 5)).tolist()
        folder.write_record(point.id, record)


def follow(path: Path, size: int) -> float:
    """Make a finished sweep, and return the CPU seconds that a launcher spends on following its points."""
    folder = SweepFolder.create(path, large_plan(size))
    random, seconds = np.random.default_rng(0), 0.0
    with Monitor(folder, Terminal(Console(file=io.StringIO()))) as monitor:
        monitor.watch(point.id for point in folder.plan.points)
        for point in folder.plan.points:
            finish(folder, point, random)
            start = time.process_time()
            monitor.poll()
            seconds += time.process_time() - start
    return seconds


def commands(folder: SweepFolder, scratch: Path) -> dict[str, list[str]]:
    """Return Python's arguments for each thing that is timed, by its name."""
    path, point = str(folder.path), min((folder.path / "points").iterdir()).name
    verbs = {
        "--help": [],
        "status": [path],
        "logs": [path, point],
        "export": [path, point],
        "pick": [path, "--max-latency", "1s"],
        "compare": [path, path],
        "report": [path],
        "resume": [path],
        "cancel": [path],
        "merge": [str(scratch / "merged"), path],
    }
    timed = {verb: ["-m", "launcher", verb, *arguments] for verb, arguments in verbs.items()}
    for function in ("load", "pick"):
        timed[f"shardsweep.{function}"] = ["-c", f"import shardsweep; shardsweep.{function}({path!r})"]
    return timed


def timed(*arguments: str | Path) -> str:
    """Run Python with these arguments, and return the time and the memory that the whole process took."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    exit_code = os.waitstatus_to_exitcode(status)
    return f"{wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1e3:.0f} MB, exit code {exit_code}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", nargs="*", type=int, default=[60, 10_000])
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--keep", type=Path, metavar="DIR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for size in args.points:
            print(f"{size} points", flush=True)
            path = (args.keep or scratch) / str(size)
            if not path.exists():
                with ProcessPoolExecutor(1) as pool:  # a command would inherit this process's peak memory
                    seconds = pool.submit(follow, path, size).result()
                print(f"  keeping the CSV files current: {seconds:.1f} s of CPU", flush=True)
            for title, arguments in commands(SweepFolder(path), scratch).items():
                if title in (args.only or [title]):
                    print(f"  {title}: {timed(*arguments)}", flush=True)
            shutil.rmtree(scratch / "merged", ignore_errors=True)


if __name__ == "__main__":
    main()
