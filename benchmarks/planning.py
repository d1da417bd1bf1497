"""This benchmark times a dry run of 10,000 points, which should take under 30 s.

python -m benchmarks.planning
python -m benchmarks.planning --points 1000 --stock   # beside Hydra's multirun with an empty task
"""

import argparse
import sys
import tempfile

import hydra

from benchmarks.sweeping import seconds
from launcher.config import schema
from launcher.config.compose import CONF

GRID = [
    "parallel=ulysses,ring",
    "degree=2,4",
    "workload.steps=range(1,11)",
    "baseline=false",
]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--points", type=int, default=10_000, help="a multiple of 40")
    parser.add_argument("--stock", action="store_true", help="also time Hydra, at about 0.3 s a point")
    args = parser.parse_args()
    grid = [*GRID, f"seed=range({args.points // 40})", f"max_points={args.points}"]
    with tempfile.TemporaryDirectory() as scratch:
        ours = seconds("launcher", "-m", *grid, "dry_run=true", f"out='{scratch}/ours'")
        print(f"shardsweep: {ours:.1f} s for {args.points:,} points", flush=True)
        if args.stock:
            stock = seconds("benchmarks.planning", "-m", *grid, f"hydra.sweep.dir='{scratch}/stock'")
            print(f"stock Hydra: {stock:.1f} s, {stock / ours:.1f}× ours")


if __name__ == "__main__":
    if "-m" in sys.argv:
        schema.register()
        hydra.main(str(CONF), "config", version_base="1.3")(lambda config: None)()
    else:
        main()
