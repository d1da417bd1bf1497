"""A forecast, and then the real sweep that it is judged on. The forecast comes first and never sees it.

python -m benchmarks.forecasting experiment=forecast_latency
python -m benchmarks.forecasting experiment=forecast_memory --link nvlink
python -m benchmarks.forecasting model=pixart parallel=all n_gpus=8 --link nvlink --forecast-only
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.sweeping import seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a sweep")
    parser.add_argument("--link", help="as launcher.link; by default this machine's is measured")
    parser.add_argument("--forecast-only", action="store_true")
    parser.add_argument("--out", type=Path, help="keep both sweep folders in this one")
    args = parser.parse_args()
    sweep = ["launcher", "-m", "--config-dir", Path(__file__).with_name("conf"), *args.overrides]
    link = [f"launcher.link='{args.link}'"] if args.link else []

    with tempfile.TemporaryDirectory() as scratch:
        forecast, real = (Path(args.out or scratch, name) for name in ("forecast", "real"))
        took = seconds(*sweep, "launcher=forecast", *link, f"out='{forecast}'", quiet=not args.forecast_only)
        print(f"The forecast took {took:.0f} s", flush=True)
        if not args.forecast_only:
            took = seconds(*sweep, f"out='{real}'")
            print(f"The real sweep took {took:.0f} s", flush=True)
            seconds("launcher", "compare", forecast, real, quiet=False)


if __name__ == "__main__":
    main()
