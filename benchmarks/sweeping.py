"""This benchmark compares a sweep's wall time with that of a loop that starts torchrun for each point.

python -m benchmarks.sweeping degree=1,2,4,8 workload.steps=3 warmup_runs=0 repeats=1
python -m benchmarks.sweeping experiment=xdit_pixart_mini
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from results.store.folder import SweepFolder
from results.store.records import RankRecord


def run_one_point(path: str, point_id: str) -> None:
    """Run one point as a rank under torchrun, with the same workload, timer and record as a warm rank."""
    from workloads.base import Shelf
    from workloads.rank import run_point
    from workloads.runtime import machine

    folder = SweepFolder(path)
    point = next(point for point in folder.plan.points if point.id == point_id)
    record = RankRecord(int(os.environ["RANK"]), socket.gethostname(), time.time())
    folder.write_record(point.id, record)
    folder.write_record(point.id, run_point(folder, point, record, machine.join(point), Shelf()))
    os._exit(0)  # as warm ranks do, so that the loop does not pay for a slower exit


def seconds(*arguments: object, quiet: bool = True) -> float:
    """Run `python -m` with these arguments, and return its wall time."""
    start, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL if quiet else None)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--point", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.point:
        return run_one_point(*args.point)

    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        ours = seconds("launcher", "-m", *args.overrides, f"out='{scratch}/ours'")
        folder = SweepFolder.create(Path(scratch, "loop"), SweepFolder(Path(scratch, "ours")).plan)
        points = [point for point in folder.plan.points if not point.skipped]
        print(f"shardsweep: {len(points)} points in {ours:.1f} s", flush=True)
        loop = 0.0
        for done, point in enumerate(points, 1):
            torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            script = ["-m", "benchmarks.sweeping", "--point", str(folder.path), point.id]
            loop += seconds(*torchrun, f"--nproc-per-node={point.n_gpus}", *script)
            print(f"a loop of torchrun: {done} points in {loop:.1f} s, {loop / ours:.2f}× ours", flush=True)


if __name__ == "__main__":
    main()
