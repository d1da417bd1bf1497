"""This benchmark times a sweep of four one-rank points on two cores, one at a time and then side by side.

python -m benchmarks.packing
python -m benchmarks.packing workload.calls=100
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import results
from benchmarks.sweeping import seconds

POINTS = ("workload=attention", "seed=0,1,2,3", "device=cpu", "workload.calls=30")
TARGET = 1.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, cores[:2])

    ratios = []
    for _ in range(args.rounds):
        alone, packed = (_sweep(side_by_side, args.overrides) for side_by_side in (False, True))
        ratios.append(alone / packed)
    print(f"side by side is {statistics.median(ratios):.2f}× as fast; the target is {TARGET}×")


def _sweep(side_by_side: bool, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        out, key = Path(scratch, "sweep"), f"launcher.side_by_side={side_by_side}".lower()
        taken = seconds("launcher", "-m", *POINTS, *overrides, key, f"out='{out}'")
        table = results.load(out)
    each = (table["setup_s"] + table["warmup_s"] + table["latency_s"] * table["repeats"]).mean()
    print(f"{key:28} {taken:5.1f} s for {len(table)} points of {each:.1f} s each", flush=True)
    return taken


if __name__ == "__main__":
    main()
