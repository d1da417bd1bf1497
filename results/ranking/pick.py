"""This module picks the best row of each task within a user's limits, and says how far to trust it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from results import garbage, units
from results.columns import Row
from results.errors import ShardsweepError
from results.prices import Prices, price_of, read_prices
from results.ranking import warnings
from results.ranking.limits import Breach, Limits
from results.ranking.matching import Matching
from results.ranking.options import Option, Task, find_tasks
from results.ranking.ranker import Ranker, Score, interval
from results.store import code
from results.store.alignment import align_folders
from results.store.folder import CachedFolder
from results.store.records import Point
from results.store.state import NO_RESULT
from results.tables.merge import Merge

GOALS = ("cost", "latency", "objective")
_MOST_MISSES = 3
_MOST_FILES = 3  # in one remark

# Returns the reasons, other than limits, why a row must not win.
Check = Callable[[Option], Iterable[Breach]]


@dataclass(frozen=True)
class Question:
    """A Question says what `pick` should minimise, and under which conditions."""

    limits: Limits
    by: str = "objective"  # one of GOALS. A workload that has no objective is then ranked by latency
    prices: Prices = field(default_factory=dict)
    across: tuple[str, ...] = ()  # the keys whose values compete, although they define different tasks
    checks: tuple[Check, ...] = ()

    @classmethod
    def read(
        cls, limits: Limits, by: str | None, price: str | float | Prices | None, across: Sequence[str] = ()
    ) -> "Question":
        """Build a question from the options as the user gave them."""
        if by not in (None, *GOALS):
            raise ShardsweepError(f"by={by!r} is not one of: {', '.join(GOALS)}")
        keys = tuple(key.strip() for names in across for key in names.split(","))
        return cls(limits, by or ("cost" if limits.max_latency else "objective"), read_prices(price), keys)

    def goal(self, task: Task) -> str:
        """Return what ranks a task's rows: cost, latency, or the column of its objective."""
        if self.by != "objective":
            return self.by
        if task.objective:
            return task.objective.column
        # The smallest batch always has the lowest latency, so batch sizes compete by their cost.
        return "cost" if any(key.endswith("batch_size") for key in self.across) else "latency"

    def ranker(self, task: Task) -> Ranker:
        if self.by == "objective" and task.objective:
            return Ranker(task.objective)
        if self.goal(task) == "latency":
            return Ranker()
        prices = {option: self.price(option) for option in task.options if option.eligible}
        if not any(prices.values()):
            return Ranker(by_cost=True)
        for option, price in prices.items():
            if price is None:
                raise ShardsweepError(
                    f"the device {option.row.get('device')} has no price, so its rows cannot be ranked by "
                    "cost; give it one with --price NAME=PRICE, where NAME is a word of the device's name"
                )
        by_row = {id(option.row): price or 1 for option, price in prices.items()}
        return _MoneyRanker(by_cost=True, prices=by_row)

    def breaches(self, option: Option, ranker: Ranker) -> list[Breach]:
        breaches = self.limits.breaches(option)
        if ranker.objective and ranker.score(option.row).value == math.inf:
            breaches.append(Breach(f"it has no {ranker.objective.column}"))
        for check in self.checks:
            breaches += check(option)
        return breaches

    def price(self, option: Option) -> float | None:
        """Return the price of an hour on the row's device. `--price` overrides `launcher.price`."""
        device = str(option.row.get("device"))
        launcher = (option.quality_from or option).point.config["launcher"]  # tune's forecasts have no site
        site_prices = read_prices(launcher.get("price"))
        return price_of(device, self.prices) or price_of(device, site_prices)

    def money(self, option: Option) -> float | None:
        """Return what one sample costs, if the row's device has a price."""
        price = self.price(option)
        return price and price * option.gpu_seconds / 3600


@dataclass(frozen=True)
class _MoneyRanker(Ranker):
    """This ranker weights each row's GPU-seconds by the price of its device."""

    prices: dict[int, float] = field(default_factory=dict)  # by the identity of the row

    def score(self, row: Row) -> Score:
        return Score(*(self.prices[id(row)] * figure for figure in super().score(row)))


@dataclass(frozen=True)
class Pick:
    """A Pick is the answer for one task."""

    task: Task
    best: Option | None
    runners_up: list[Option] = field(default_factory=list)  # the other rows that fit, the best first
    ties: list[Option] = field(default_factory=list)  # the runners-up whose intervals overlap the best's
    remarks: list[str] = field(default_factory=list)
    # The rows that would beat the best but for their breaches. Those that miss by the least come first.
    rejected: list[tuple[Option, list[Breach]]] = field(default_factory=list)

    @property
    def misses(self) -> list[tuple[Option, list[Breach]]]:
        return self.rejected[:_MOST_MISSES]

    @property
    def best_measured(self) -> Option | None:
        """Return the best row that really ran, if the winner is a forecast."""
        if not (self.best and self.best.forecast):
            return None
        return next((option for option in self.runners_up if not option.forecast), None)


@garbage.rare_collection()
def pick(folders: Sequence[str | os.PathLike[str]], question: Question) -> list[Pick]:
    """Return the answer for each task in these sweep folders."""
    distinct = {folder.path.resolve(): folder for folder in map(CachedFolder, folders)}
    align_folders(list(distinct.values()))
    tasks = find_tasks([Merge(folder) for folder in distinct.values()], question.across)
    if not tasks:
        raise ShardsweepError("there is nothing to pick from: name a sweep with a timed workload")
    question.limits.require_columns([option for task in tasks for option in task.options])
    return [pick_for_task(task, question) for task in tasks]


def pick_for_task(task: Task, question: Question) -> Pick:
    """Rank the options of one task, and return the best that has no breach."""
    ranker = question.ranker(task)
    superseded = _superseded_forecasts(task.options)
    eligible = [option for option in task.options if option.eligible and option not in superseded]
    options = sorted(eligible, key=lambda option: ranker.order(option.row))
    breaches = {option: question.breaches(option, ranker) for option in options}
    fitting = [option for option in options if not breaches[option]]
    if any(option.kind != "unchecked" and not option.forecast for option in fitting):
        for option in fitting:
            if option.kind == "unchecked":
                breaches[option].append(Breach("its output was not checked"))
        fitting = [option for option in fitting if not breaches[option]]

    def distance_from_limits(option: Option) -> tuple[float, int]:
        return math.prod(breach.excess for breach in breaches[option]), len(breaches[option])

    better = options[: options.index(fitting[0])] if fitting else options
    rejected = [(option, breaches[option]) for option in sorted(better, key=distance_from_limits)]
    task_remarks = list(_remarks_on_task(task, question))
    if not fitting:
        return Pick(task, None, remarks=task_remarks, rejected=rejected)
    best, *others = fitting
    ties = [other for other in others if not ranker.beats(best.row, other.row)]
    remarks = warnings.of_winner(best.row, [other.row for other in others], ranker)
    remarks += [*_remarks_on_winner(best, task, question.limits), *task_remarks]
    return Pick(task, best, others, ties, remarks, rejected)


def _superseded_forecasts(options: list[Option]) -> set[Option]:
    """Return the forecasts of points that have since run on the same device, however they ended."""
    forecasts = [option for option in options if option.forecast]
    ran = [option for option in options if not option.forecast and option.kind not in ("shared", *NO_RESULT)]
    if not (forecasts and ran):
        return set()
    keys = forecasts[0].point.traits.keys
    ignored = [name for name, key in keys.items() if not key.affects_forecast]
    superseded = set()
    for device in {option.row.get("device") for option in ran}:
        matched = Matching(_points_on(device, forecasts), _points_on(device, ran), ignored).nearest()
        superseded |= {forecasts[int(index)] for index in matched}
    return superseded


def _points_on(device: object, options: list[Option]) -> list[Point]:
    """Return the points that ran on a device. Each has its index as its id, as two folders may share ids."""
    return [
        replace(option.point, id=str(index))
        for index, option in enumerate(options)
        if option.row.get("device") == device
    ]


def _remarks_on_winner(best: Option, task: Task, limits: Limits) -> Iterator[str]:
    row = best.row
    if best.forecast:
        yield "This is a forecast: it was not measured, and its output was not checked."
    if learned := row.get("forecast_learned"):
        yield f"Learned {learned}."
    if best.kind == "unchecked":
        yield "It is unchecked: nothing has shown its output to be right."
    if limits.max_latency:
        longest = interval(row)[1] + best.wait_s - best.latency_s
        if longest > limits.max_latency:
            subject = "Its worst case is" if best.forecast else "Its interval reaches"
            yield f"{subject} {units.seconds(longest)}, which is over the latency limit."
        if not best.end_to_end_s and any(option.end_to_end_s for option in task.options):
            yield "Its end-to-end time is not known, so the latency limit covers only its denoising."
    if best.lossy and row.get("pictures") == 1:
        yield "Its quality rests on one picture; workload.prompts=FILE gives it more."
    for shortfall in limits.quality_shortfalls(best):
        yield (
            f"Its {shortfall.text}. It passed the output check with no lossy method, so the difference is "
            f"the model's own rounding in {best.point.config.get('dtype')}."
        )


def _remarks_on_task(task: Task, question: Question) -> Iterator[str]:
    eligible = [option for option in task.options if option.eligible]
    devices = sorted({str(option.row["device"]) for option in eligible})
    if len(devices) > 1 and len(set(map(question.price, eligible))) == 1:
        yield (
            f"Rows ran on {' and '.join(devices)}, and a second of each counts the same. "
            "Give each device its price with --price NAME=PRICE,NAME=PRICE."
        )
    versions = code.combined(option.merge.states[option.point.id].code for option in eligible)
    if edited := code.mixed(versions):
        yield f"The rows ran different versions of {units.listed(edited, _MOST_FILES)}."
    if left_out := task.left_out:
        counts = ", ".join(f"{count} {kind}" for kind, count in left_out.items())
        yield f"Some rows cannot win: {counts}."
