"""A dry run of 1,000 points, beside stock Hydra multirun over the same configs with an empty task.

python -m benchmarks.planning
"""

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
    "seed=range(25)",
    "baseline=false",
]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ours = seconds("launcher", "-m", *GRID, "dry_run=true", f"out='{scratch}/ours'")
        print(f"shardsweep: {ours:.1f} s", flush=True)
        stock = seconds("benchmarks.planning", "-m", *GRID, f"hydra.sweep.dir='{scratch}/stock'")
        print(f"stock Hydra: {stock:.1f} s, {stock / ours:.1f}× ours")


if __name__ == "__main__":
    if "-m" in sys.argv:
        schema.register()
        hydra.main(str(CONF), "config", version_base="1.3")(lambda config: None)()
    else:
        main()
