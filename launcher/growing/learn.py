"""A copy of a forecast, priced again with what a real sweep has shown of its cluster."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from launcher.growing.merge import merge
from results.forecast import real_sweep
from results.forecast.accuracy import Accuracy, Trial
from results.ranking.ranker import interval, latency
from results.store.folder import SweepFolder
from results.store.records import Cell, Point, Status
from results.tables.merge import Merge
from workloads.forecast.learning import Example, LearnedCorrection, fit, left_over, store
from workloads.forecast.links import Cluster, site_key, stored_sites
from workloads.forecast.trace import Traced
from workloads.registry import config_of
from workloads.spec import BadInput


def lessons(forecast: Merge, measured: Merge, ignore: Sequence[str] = ()) -> list[Trial]:
    """The points that a forecast can learn from."""
    ours, theirs = forecast.folder.path, measured.folder.path
    if not forecast.folder.plan.forecast:
        raise BadInput(f"{ours} is a real sweep; name the forecast first, then the real sweep")
    if measured.folder.plan.forecast:
        raise BadInput(f"{theirs} is a forecast, and only a real sweep can teach one")
    if real_sweep.unfinished(forecast):
        raise BadInput(
            f"{ours} is not finished; wait for it, or run: shardsweep resume {shlex.quote(str(ours))}"
        )
    accuracy = Accuracy(forecast, measured, ignore)
    if not accuracy.matched:
        keys = ", ".join(accuracy.matching.obstacles())
        raise BadInput(f"no point of {theirs} is in {ours}: they differ in {keys}; see --ignore")
    if not (usable := [trial for trial in accuracy.trials if trial.ranks > 1 and trial.comparable]):
        raise BadInput(
            f"{theirs} has nothing to teach: that takes a point of several ranks that is ok in both, "
            "with a device for each rank, of the kind that made the forecast, on as many nodes as it assumed"
        )
    return usable


def learn(out: Path, forecast: Merge, trials: Sequence[Trial]) -> SweepFolder:
    """Each link that the forecast swept is corrected apart. What it had learned before is forgotten."""
    sites, given = stored_sites(forecast.folder), {trial.forecast["point"] for trial in trials}

    @cache
    def priced(name: str) -> tuple[Traced, Cluster]:
        config = config_of(forecast.points[name])
        if (traced := Traced.read(forecast.folder, name, config.layout)) is None:
            raise BadInput(f"{forecast.folder.path} kept no traces of {name}; make the forecast again")
        if site_key(config) not in sites:
            raise BadInput(f"{forecast.folder.links_file} lacks the links of {name}; make the forecast again")
        return traced, Cluster.of(config, sites)

    # By site and real point: forecasts for several memory sizes are of one run, which must count once.
    examples: dict[str, dict[Cell, Example]] = defaultdict(dict)
    for trial in trials:
        point = forecast.points[str(trial.forecast["point"])]
        seconds, (low, high) = latency(trial.measured), interval(trial.measured)
        example = Example(*priced(point.id), seconds, (high - low) / 2 / seconds)
        examples[_site(point)][trial.measured["point"]] = example

    def lesson(site: str, ranks: int) -> LearnedCorrection:
        if not (own := list(examples[site].values())):
            return LearnedCorrection(site, ranks)
        correction = fit(own, ranks)
        return LearnedCorrection(site, ranks, len(own), correction, left_over(own, ranks, correction))

    def price_again(folder: SweepFolder) -> None:
        finished = [
            point for point in forecast.points.values() if forecast.states[point.id].status == Status.OK
        ]
        split = [point for point in finished if point.n_gpus > 1]
        sizes = sorted({(_site(point), point.n_gpus) for point in split})
        learned = {size: lesson(*size) for size in sizes}
        for point in split:
            columns = learned[_site(point), point.n_gpus].columns(*priced(point.id))
            columns["forecast_given"] = point.id in given
            record = forecast.states[point.id].records[0]
            folder.write_record(point.id, replace(record, columns=record.columns | columns))
        store(folder, list(learned.values()))

    return merge(out, [forecast], amend=price_again)


def _site(point: Point) -> str:
    return site_key(config_of(point))
