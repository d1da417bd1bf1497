"""The best row of each work within limits, with all that a user should know before relying on it."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from results import units
from results.errors import ShardsweepError
from results.keys import flatten
from results.ranking import warnings
from results.ranking.limits import Breach, Limits, Quantity, quantity
from results.ranking.options import Option, Work, works
from results.ranking.ranker import Ranker, interval
from results.store import code
from results.store.alignment import align_folders
from results.store.folder import CachedFolder
from results.store.state import NO_RESULT
from results.tables.merge import Merge

GOALS = ("cost", "latency")
_MISSES = 3
_NAMED = 3  # files in one remark


@dataclass(frozen=True)
class Question:
    limits: Limits
    by: str | None = None  # null: cost under a latency limit; otherwise the workload's objective, or latency
    price: float | None = None  # of a GPU-hour

    @classmethod
    def read(cls, limits: Limits, by: str | None, price: Quantity) -> "Question":
        if by not in (None, *GOALS):
            raise ShardsweepError(f"by={by!r} is not one of: {', '.join(GOALS)}")
        goal = by or ("cost" if limits.max_latency else None)
        return cls(limits, goal, quantity("price", price, {}, "2.5"))

    def ranker(self, work: Work) -> Ranker:
        return Ranker(None if self.by else work.options[0].point.traits.objective, self.by == "cost")

    def breaches(self, option: Option, ranker: Ranker) -> list[Breach]:
        breaches = self.limits.breaches(option)
        if ranker.objective and ranker.score(option.row).value == math.inf:
            breaches.append(Breach(f"it has no {ranker.objective.column}"))
        return breaches

    def money(self, option: Option) -> float | None:
        """What a sample costs."""
        return self.price and self.price * option.gpu_seconds / 3600


@dataclass(frozen=True)
class Pick:
    work: Work
    best: Option | None
    ties: list[Option] = field(default_factory=list)  # their intervals overlap the best's
    remarks: list[str] = field(default_factory=list)
    misses: list[tuple[Option, list[Breach]]] = field(default_factory=list)  # the nearest that would beat it
    measured: Option | None = None  # the best that was measured, if a forecast beat it


def pick(folders: Sequence[str | os.PathLike[str]], question: Question) -> list[Pick]:
    distinct = {folder.path.resolve(): folder for folder in map(CachedFolder, folders)}
    align_folders(list(distinct.values()))
    if not (found := works([Merge(folder) for folder in distinct.values()])):
        raise ShardsweepError("there is nothing to pick from: name a sweep with a timed workload")
    return [_pick(work, question) for work in found]


def _pick(work: Work, question: Question) -> Pick:
    ranker = question.ranker(work)
    eligible = [option for option in _unsuperseded(work.options) if option.eligible]
    options = sorted(eligible, key=lambda option: ranker.order(option.row))
    breaches = {option: question.breaches(option, ranker) for option in options}
    fitting = [option for option in options if not breaches[option]]
    if any(option.kind != "unchecked" and not option.forecast for option in fitting):
        breaches |= {
            one: [Breach("its output was not checked")] for one in fitting if one.kind == "unchecked"
        }
        fitting = [option for option in fitting if not breaches[option]]

    better = options[: options.index(fitting[0])] if fitting else options
    nearest = sorted(better, key=lambda one: (math.prod(b.excess for b in breaches[one]), len(breaches[one])))
    misses = [(option, breaches[option]) for option in nearest[:_MISSES]]
    if not fitting:
        return Pick(work, None, remarks=list(_about_work(work)), misses=misses)
    best, *others = fitting
    ties = [other for other in others if not ranker.beats(best.row, other.row)]
    remarks = warnings.of_winner(best.row, [other.row for other in others], ranker)
    remarks += [*_about_row(best, question.limits), *_about_work(work)]
    measured = next((other for other in others if best.forecast and not other.forecast), None)
    return Pick(work, best, ties, remarks, misses, measured)


def _unsuperseded(options: list[Option]) -> list[Option]:
    """Less the forecasts of what has since been run on that device, however it ended."""
    if not any(option.forecast for option in options):
        return options
    ran = [one for one in options if not one.forecast and one.kind not in ("shared", *NO_RESULT)]
    known = {_setting(option) for option in ran}
    return [option for option in options if not (option.forecast and _setting(option) in known)]


def _setting(option: Option) -> str:
    point = option.point
    keys = {name: value for name, value in flatten(point.config).items() if point.key(name).affects_forecast}
    own = {k: v for k, v in keys.items() if v and (k in point.lossy or point.key(k).competes)}
    return repr([option.row.get("device"), sorted(own.items())])


def _about_row(best: Option, limits: Limits) -> Iterator[str]:
    row, longest = best.row, interval(best.row)[1]
    if best.forecast:
        yield "a forecast: it was not measured, and its output was not checked"
    if learned := row.get("forecast_learned"):
        yield f"Learned {learned}."
    if best.kind == "unchecked":
        yield "unchecked: nothing has shown its output to be right"
    if limits.max_latency and longest > limits.max_latency:
        reach = "its worst case is" if best.forecast else "its interval reaches"
        yield f"{reach} {units.seconds(longest)}, which is over the latency limit"
    if best.lossy and row.get("pictures") == 1:
        yield "its quality rests on one picture; workload.prompts=FILE gives it more"
    if limits.is_under_psnr(best):
        yield (
            f"its worst picture is at {units.decibels(best.worst_psnr_db)}, under the limit of "
            f"{units.decibels(limits.min_psnr)}; it passed the output check with no lossy method, so that is "
            f"the model's own rounding in {best.point.config.get('dtype')}"
        )


def _about_work(work: Work) -> Iterator[str]:
    if len(devices := sorted({str(one.row["device"]) for one in work.options if one.eligible})) > 1:
        yield f"rows ran on {' and '.join(devices)}, and a second of each counts the same"
    ran = (one.merge.states[one.point.id].code for one in work.options if one.eligible)
    if edited := code.mixed(code.combined(ran)):
        yield f"the folders ran different versions of {units.listed(edited, _NAMED)}"
    if left_out := work.left_out:
        yield "left out: " + ", ".join(f"{count} {kind}" for kind, count in left_out.items())
