"""A forecast, and then the real sweep that it is judged on. The forecast comes first and never sees it.

python -m benchmarks.forecasting experiment=forecast_latency
python -m benchmarks.forecasting experiment=forecast_memory --link nvlink
python -m benchmarks.forecasting model=pixart parallel=all n_gpus=8 --link nvlink --forecast-only
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def launcher(*arguments: object, quiet: bool = False) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "launcher", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL if quiet else None)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a sweep")
    parser.add_argument("--link", help="as launcher.link; by default this machine's is measured")
    parser.add_argument("--forecast-only", action="store_true")
    parser.add_argument("--out", type=Path, help="keep both sweep folders in this one")
    args = parser.parse_args()
    sweep = ["-m", "--config-dir", Path(__file__).with_name("conf"), *args.overrides]
    link = [f"launcher.link='{args.link}'"] if args.link else []

    with tempfile.TemporaryDirectory() as scratch:
        forecast, real = (Path(args.out or scratch, name) for name in ("forecast", "real"))
        seconds = launcher(
            *sweep, "launcher=forecast", *link, f"out='{forecast}'", quiet=not args.forecast_only
        )
        print(f"The forecast took {seconds:.0f} s", flush=True)
        if not args.forecast_only:
            seconds = launcher(*sweep, f"out='{real}'", quiet=True)
            print(f"The real sweep took {seconds:.0f} s", flush=True)
            launcher("compare", forecast, real)


if __name__ == "__main__":
    main()
