"""This module copies a forecast, and corrects the copy with what a real sweep measured."""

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


def usable_trials(forecast: Merge, measured: Merge, ignore: Sequence[str] = ()) -> list[Trial]:
    """Return the measured points that can correct the forecast. Raise `BadInput` if there are none."""
    ours, theirs = forecast.folder.path, measured.folder.path
    if not forecast.folder.plan.forecast:
        raise BadInput(f"{ours} is a real sweep; name the forecast first, then the real sweep")
    if measured.folder.plan.forecast:
        raise BadInput(f"{theirs} is a forecast, and only a real sweep can correct one")
    if real_sweep.unfinished(forecast):
        raise BadInput(
            f"{ours} is not finished; wait for it, or run: shardsweep resume {shlex.quote(str(ours))}"
        )
    accuracy = Accuracy(forecast, measured, ignore)
    if not accuracy.matched:
        keys = ", ".join(accuracy.matching.obstacles())
        raise BadInput(f"no point of {theirs} is in {ours}: they differ in {keys}; see --ignore")
    usable = [trial for trial in accuracy.trials if trial.ranks > 1 and trial.comparable]
    if not usable:
        raise BadInput(
            f"{theirs} has no point that can correct the forecast. Such a point has several ranks, is ok in "
            "both sweeps, and ran on the forecast's kind of device and number of nodes, with no device shared"
        )
    return usable


def learn(out: Path, forecast: Merge, trials: Sequence[Trial]) -> SweepFolder:
    """Write a corrected copy of the forecast to `out`, replacing any earlier corrections.

    Each link that the forecast swept is corrected separately.
    """
    sites = stored_sites(forecast.folder)
    given = {trial.forecast["point"] for trial in trials}

    @cache
    def priced(name: str) -> tuple[Traced, Cluster]:
        config = config_of(forecast.points[name])
        traced = Traced.read(forecast.folder, name, config.layout)
        if traced is None:
            raise BadInput(f"{forecast.folder.path} kept no traces of {name}; make the forecast again")
        if site_key(config) not in sites:
            raise BadInput(f"{forecast.folder.links_file} lacks the links of {name}; make the forecast again")
        return traced, Cluster.of(config, sites)

    # Several forecast points, such as those for two memory sizes, may match one real point. It counts once.
    examples: dict[str, dict[Cell, Example]] = defaultdict(dict)
    for trial in trials:
        point = forecast.points[str(trial.forecast["point"])]
        seconds = latency(trial.measured)
        low, high = interval(trial.measured)
        example = Example(*priced(point.id), seconds, (high - low) / 2 / seconds)
        examples[_site(point)][trial.measured["point"]] = example

    def correction_for(site: str, ranks: int) -> LearnedCorrection:
        of_site = list(examples[site].values())
        if not of_site:
            return LearnedCorrection(site, ranks)
        correction = fit(of_site, ranks)
        return LearnedCorrection(site, ranks, len(of_site), correction, left_over(of_site, ranks, correction))

    def price_again(folder: SweepFolder) -> None:
        finished = [
            point for point in forecast.points.values() if forecast.states[point.id].status == Status.OK
        ]
        split = [point for point in finished if point.n_gpus > 1]
        sizes = sorted({(_site(point), point.n_gpus) for point in split})
        learned = {size: correction_for(*size) for size in sizes}
        for point in split:
            columns = learned[_site(point), point.n_gpus].columns(*priced(point.id))
            columns["forecast_given"] = point.id in given
            record = forecast.states[point.id].records[0]
            folder.write_record(point.id, replace(record, columns=record.columns | columns))
        store(folder, list(learned.values()))

    return merge(out, [forecast], amend=price_again)


def _site(point: Point) -> str:
    return site_key(config_of(point))
