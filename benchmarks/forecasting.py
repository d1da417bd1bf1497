"""Measure a forecast's accuracy: make the forecast, then run the real sweep, and compare the two.

The forecast then learns from its fastest layout for each kind of traffic and number of ranks, and is judged
again on the other layouts. The same is done for a copy whose links are twice too fast.

python -m benchmarks.forecasting experiment=forecast_latency
python -m benchmarks.forecasting experiment=forecast_memory --link nvlink
python -m benchmarks.forecasting model=pixart parallel=all n_gpus=8 --link nvlink --forecast-only
python -m benchmarks.forecasting --again sweeps/forecasting-DATE
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.sweeping import seconds
from launcher.growing.learn import learn
from results.forecast.accuracy import Accuracy, Trial, score
from results.ranking.ranker import latency
from results.store.files import write_json
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from workloads.forecast.links import stored_sites

_TARGETS = "median error 5% of all and 10% at 8 ranks; 90% inside; median range under ±20%"


def show(title: str, trials: Iterable[Trial]) -> None:
    if found := score(trials):
        ranges = "" if found.inside is None else f"{found.inside:8.0%}{f'±{found.median_half_width:.1%}':>14}"
        print(f"{title:36}{found.points:7}{found.median_error:14.1%}{ranges}")


def show_by_ranks(title: str, trials: list[Trial]) -> None:
    show(title, trials)
    for ranks in sorted({trial.ranks for trial in trials}):
        show(f"  {ranks} ranks", (trial for trial in trials if trial.ranks == ranks))


def with_faster_links(forecast: Merge, scratch: Path) -> Merge:
    """Return a copy of the forecast in which each timed transfer takes half as long."""
    copy = SweepFolder(shutil.copytree(forecast.folder.path, scratch / "halved"))
    sites = stored_sites(copy)
    for site in sites.values():
        for curve in site["link"].get("curves", []):
            for key in ("seconds", "drag_s"):
                curve[key] = [seconds / 2 for seconds in curve[key]]
    write_json(copy.links_file, {"sites": sites})
    return Merge(learn(scratch / "hopeful", Merge(copy), []))  # with no examples, this only simulates again


def judge(out: Path) -> None:
    forecast, real = (Merge(SweepFolder(out / name)) for name in ("forecast", "real"))
    trials = [trial for trial in Accuracy(forecast, real).trials if trial.ranks > 1 and trial.comparable]
    if not trials:
        return print("No latency can be judged: no layout is ok in both, with a device for each rank")
    print(f"\n{'':36}{'layouts':>7}{'median error':>14}{'inside':>8}{'median range':>14}")
    show_by_ranks("Forecast", trials)

    slowest_first = sorted(trials, key=lambda trial: -latency(trial.forecast))
    fastest = {(trial.ranks, trial.forecast.get("forecast_traffic")): trial for trial in slowest_first}
    given = [trial for (_, traffic), trial in fastest.items() if traffic]
    if not given:
        return
    names = {trial.forecast["point"] for trial in given}
    with tempfile.TemporaryDirectory() as scratch:
        hopeful = with_faster_links(forecast, Path(scratch))
        for title, variant in (("As forecast", forecast), ("With links twice too fast", hopeful)):
            print(f"\n{title}, on the layouts held out")
            learned = Merge(learn(Path(scratch, title), variant, given))
            before = Accuracy(variant, real).trials
            show("  before learning", (trial for trial in before if trial.forecast["point"] not in names))
            show(f"  after learning from {len(given)}", Accuracy(learned, real).trials)
            for correction in dict.fromkeys(row.get("forecast_learned") for row in learned.rows.values()):
                print(f"  Learned {correction}\n" if correction else "", end="")
    print(f"\nTargets, on CPU ranks of a 16-core host: {_TARGETS}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a sweep")
    parser.add_argument("--link", help="as launcher.link; by default this machine's is measured")
    parser.add_argument("--forecast-only", action="store_true")
    parser.add_argument(
        "--out", type=Path, help="the folder for the sweeps; sweeps/forecasting-DATE by default"
    )
    parser.add_argument("--again", type=Path, metavar="DIR", help="run nothing, and judge an earlier --out")
    args = parser.parse_args()
    if args.again:
        return judge(args.again)
    sweep = ["launcher", "-m", "--config-dir", Path(__file__).with_name("conf"), *args.overrides]
    link = [f"launcher.link='{args.link}'"] if args.link else []
    out, start = args.out or Path(time.strftime("sweeps/forecasting-%Y%m%d-%H%M%S")), time.perf_counter()

    forecast, real = out / "forecast", out / "real"
    took = seconds(*sweep, "launcher=forecast", *link, f"out='{forecast}'", quiet=not args.forecast_only)
    print(f"The forecast took {took:.0f} s", flush=True)
    if not args.forecast_only:
        took = seconds(*sweep, f"out='{real}'")
        print(f"The real sweep took {took:.0f} s", flush=True)
        seconds("launcher", "compare", forecast, real, quiet=False)
        judge(out)
    print(f"{time.perf_counter() - start:.0f} s in all; the sweeps are in {out}")


if __name__ == "__main__":
    main()
