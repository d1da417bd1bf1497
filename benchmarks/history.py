"""This benchmark times `load`, `compare` and `report` on a year of nightly sweeps: 365 folders of 60 points.

python -m benchmarks.history [--nights 365] [--points 60] [--keep DIR]

The plan is a real one: layouts of 1 to 8 ranks. The records and outputs are made up. Latencies vary by 2%
between nights, and the commit, the version of torch and the device change on some nights. With `--keep`, the
folders stay in DIR, and a later run reuses them.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.merging import large_plan, timed
from results.store.folder import SweepFolder
from results.store.records import Plan, RankRecord, Status
from results.tables import row_cache
from results.tables.merge import Merge

GRID = ["parallel=ulysses,ring,tensor,pipefusion", "degree=1,2,4,8"]
NOISE = 0.02

_FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=UTC)


def make_history(root: Path, nights: int, points: int) -> list[Path]:
    """Make a finished sweep folder in `root` for each night, unless it exists, and return their paths."""
    paths = [root / f"{_FIRST_NIGHT + timedelta(days=night):%Y-%m-%d}" for night in range(nights)]
    missing = [night for night, path in enumerate(paths) if not path.exists()]
    if missing:
        plan = large_plan(points, GRID)
        for night in missing:
            _make_night(paths[night], plan, night)
    return paths


def _make_night(path: Path, plan: Plan, night: int) -> None:
    start = _FIRST_NIGHT + timedelta(days=night)
    random = np.random.default_rng(night)
    folder = SweepFolder.create(path, replace(plan, created=start.isoformat(), secrets=[]))
    record = RankRecord(0, "host", 0.0, Status.OK, device="Card A" if night < 200 else "Card B")
    record.environment = {"python": "3.11.7", "torch": f"2.{11 + night // 120}.0", "cuda": "13.0"}
    record.commit = f"{night // 7 + 1:012x}"
    record.code = {"shardsweep": "0123456789ab"}
    record.peak_memory_bytes = record.sent_bytes = record.weight_bytes = 10**9
    for index, point in enumerate(plan.points):
        seconds = (1 + index % 7 / 10) / point.n_gpus**0.8 * random.normal(1, NOISE)
        record.started = start.timestamp() + 60 * index
        record.columns = {"samples_per_s": 1 / seconds, "tflops": 400 / seconds}
        for record.rank in range(point.n_gpus):
            record.latencies_s = (seconds * random.uniform(1, 1.005, 5)).tolist()
            folder.write_record(point.id, record)
        save_file({name: np.ones((1, 4, 8, 8), "f4") for name in point.tolerances}, folder.output(point.id))
    Merge(folder).write()  # as the launcher does when a sweep ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--points", type=int, default=60)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        paths = make_history(args.keep or Path(scratch), args.nights, args.points)
        time.sleep(3)  # a folder that has just changed is not cached
        commands = {
            "load": ["-c", "import sys, shardsweep; shardsweep.load(sys.argv[1:])"],
            "compare": ["-m", "launcher", "compare"],
            "report": ["-m", "launcher", "report", "--out", f"{scratch}/trends"],
        }
        print(f"{args.nights} folders of {args.points} points")
        for name, words in commands.items():
            for path in paths:
                (path / row_cache.FILE).unlink(missing_ok=True)
            print(f"  {name}, when no folder has been read before: {timed(*words, *paths)}", flush=True)
            print(f"  {name} again: {timed(*words, *paths)}", flush=True)


if __name__ == "__main__":
    main()
