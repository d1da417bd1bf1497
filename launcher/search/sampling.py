"""This module chooses the next settings to run, from the outcomes of those that have run.

It first rules out the settings that known outcomes make pointless. Among lossy methods it then bisects, as
their order is known. For any other keys it asks Optuna.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from launcher.search.close_calls import NEGLIGIBLE
from launcher.search.space import Order, Setting, Space

_LARGEST_BISECTION = 2000  # settings. Bisection compares every pair of them
_FIRST_ROUND, _LATER_ROUNDS = 8, 2  # for Optuna
_DRAWS = 200  # from which TPE takes each suggestion. With its usual 24, it often ends beside the optimum
_FEWEST_RUNS, _MOST_RUNS = 12, 48


@dataclass(frozen=True)
class Outcome:
    """An Outcome is what the search has learned from running one setting."""

    score: float = math.inf  # the lowest is the best. It is infinite if the setting did not run to its end
    excess: float = 0.0  # how far it is outside the limits, or 0 if it is within them
    too_lossy: bool = False
    too_large: bool = False  # it ran out of memory, or is over the memory limit
    refused: bool = False  # the ranks found that this model cannot use its methods
    idle: bool = False  # its methods left the output exactly as it was

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.score == math.inf, self.excess, self.score


Outcomes = Mapping[Setting, Outcome]


def most_runs(space: Space) -> int:
    """Return how many settings a search tries if it has no budget."""
    if _can_bisect(space):
        return _MOST_RUNS
    return min(max(len(space.settings) // 4, _FEWEST_RUNS), _MOST_RUNS)


def propose(space: Space, outcomes: Outcomes, most: int, at_once: int = 1) -> list[Setting]:
    """Return at most `most` settings for the next round. The same outcomes always give the same settings.

    A bisection takes `at_once` settings a round. More of them need fewer rounds, but more runs.
    """
    candidates = open_settings(space, outcomes)
    if not outcomes and len(candidates) <= min(at_once if _can_bisect(space) else _FIRST_ROUND, most):
        return candidates
    chosen = [] if outcomes else [candidates.pop(0)]  # the plainest, which shows whether the workload runs
    if _can_bisect(space):
        trials = [setting for setting in _methods_alone(space).values() if setting in candidates]
        chosen += trials[: most - len(chosen)]
        candidates = [setting for setting in candidates if setting not in chosen]
        return chosen + _bisect(space, candidates, min(at_once, most) - len(chosen))
    count = min(_LATER_ROUNDS if outcomes else _FIRST_ROUND, most) - len(chosen)
    return chosen + _nearest(space, candidates, _ask_optuna(space, outcomes, count))


def open_settings(space: Space, outcomes: Outcomes) -> list[Setting]:
    """Return the settings that have not run, and that could still win."""
    passing = {key: outcome.score for key, outcome in outcomes.items() if not outcome.excess}
    best = min(passing.values(), default=math.inf)
    too_lossy = [setting for setting, outcome in outcomes.items() if outcome.too_lossy]
    too_slow = [setting for setting, outcome in outcomes.items() if best <= outcome.score < math.inf]
    too_large = [setting for setting, outcome in outcomes.items() if outcome.too_large]
    sizes = _size_dimensions(space, outcomes)
    alone = {key: setting for key, setting in _methods_alone(space).items() if setting in outcomes}
    scores_alone = {key: outcomes[setting].score for key, setting in alone.items()}
    useless = [space.methods(setting) for setting, outcome in outcomes.items() if outcome.refused]
    useless += [space.methods(setting) for setting in alone.values() if outcomes[setting].idle]
    # Each of the leader's methods must show that it pays.
    leaders = [setting for setting, score in passing.items() if score == best < math.inf]
    plainer = {space.without(one, position) for one in leaders for position, _ in space.methods(one)}

    def is_too_slow(setting: Setting) -> bool:
        others = too_slow
        if setting in plainer:
            others = [other for other in too_slow if space.methods(other) == space.methods(setting)]
        return any(_is_no_faster(space, scores_alone, setting, other) for other in others)

    return [
        setting
        for setting in space.settings
        if setting not in outcomes
        and not any(space.is_gentler(other, setting) for other in too_lossy)
        and not any(methods and methods <= space.methods(setting) for methods in useless)
        and not is_too_slow(setting)
        and not any(_is_larger(setting, other, sizes) for other in too_large)
    ]


def _methods_alone(space: Space) -> dict[tuple[int, int], Setting]:
    """Return a setting for each method that may be slower than none, by its dimension and its value."""
    return {
        (position, index): space.alone(position, index)
        for position, dimension in enumerate(space.dimensions)
        if dimension.may_slow and len(dimension.lines) > 1
        for index in range(len(dimension.lines))
    }


def _is_no_faster(
    space: Space, scores_alone: Mapping[tuple[int, int], float], setting: Setting, other: Setting
) -> bool:
    """Return whether a setting is gentler than another, and lacks only methods that are known to pay."""
    if not space.is_gentler(setting, other):
        return False
    for position, (index, other_index) in enumerate(zip(setting, other, strict=True)):
        if space.dimensions[position].may_slow and index != other_index:
            gentler_score = scores_alone.get((position, index or 0), -math.inf)
            if scores_alone.get((position, other_index or 0), math.inf) >= gentler_score * (1 - NEGLIGIBLE):
                return False
    return True


def _size_dimensions(space: Space, outcomes: Outcomes) -> set[int]:
    """Return the numeric dimensions that take memory: raising that key alone has made a run too large."""
    fitted = [key for key, outcome in outcomes.items() if outcome.score < math.inf and not outcome.too_large]
    too_large = [key for key, outcome in outcomes.items() if outcome.too_large]
    sizes = set()
    for position, dimension in enumerate(space.dimensions):
        has_grown = any(_is_larger(large, small, {position}) for large in too_large for small in fitted)
        if has_grown and dimension.order == Order.NUMBERS:
            sizes.add(position)
    return sizes


def _is_larger(setting: Setting, other: Setting, sizes: set[int]) -> bool:
    """Return whether a setting is at least as large as another in `sizes`, and equal to it elsewhere."""
    for position, (index, other_index) in enumerate(zip(setting, other, strict=True)):
        if index != other_index and (position not in sizes or (index or 0) < (other_index or 0)):
            return False
    return True


def _can_bisect(space: Space) -> bool:
    varied = [dimension for dimension in space.dimensions if len(dimension.lines) > 1]
    return all(dimension.lossy for dimension in varied) and len(space.settings) <= _LARGEST_BISECTION


def _bisect(space: Space, candidates: list[Setting], count: int) -> list[Setting]:
    """Choose the settings that rule out the most others, whether they turn out to pass or to fail."""
    gentler: dict[Setting, list[Setting]] = {setting: [] for setting in candidates}
    lossier: dict[Setting, list[Setting]] = {setting: [] for setting in candidates}
    for setting in candidates:
        for other in candidates:
            if space.is_gentler(other, setting):
                gentler[setting].append(other)
                lossier[other].append(setting)
    still_open = dict.fromkeys(candidates, 1.0)  # the chance that the choices so far leave a setting open

    def gain(setting: Setting) -> float:
        below = sum(still_open[other] for other in gentler[setting])
        above = sum(still_open[other] for other in lossier[setting])
        return below * above

    chosen: list[Setting] = []
    for _ in range(min(count, len(candidates))):
        setting = max((candidate for candidate in candidates if candidate not in chosen), key=gain)
        chosen.append(setting)
        for other in gentler[setting] + lossier[setting]:
            still_open[other] /= 2
        still_open[setting] = 0
    return chosen


def _ask_optuna(space: Space, outcomes: Outcomes, count: int) -> list[Setting]:
    """Tell Optuna the outcomes, and return its suggestions. They may have run or been ruled out."""
    import optuna  # late, as it is slow to import

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for dimension in space.dimensions:
        indices = range(len(dimension.lines))
        if dimension.order in (Order.NUMBERS, Order.LOSS):
            distributions[dimension.key] = optuna.distributions.IntDistribution(0, indices[-1])
        else:
            distributions[dimension.key] = optuna.distributions.CategoricalDistribution(indices)
    # The study is rebuilt in each round, so that an interrupted search needs nothing but its rows.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=1, n_ei_candidates=_DRAWS, multivariate=False, seed=len(outcomes)
    )
    study = optuna.create_study(sampler=sampler)
    ranks = sorted(outcome.rank for outcome in outcomes.values())
    for setting, outcome in outcomes.items():
        study.enqueue_trial({key: index or 0 for key, index in zip(distributions, setting, strict=True)})
        study.tell(study.ask(distributions), ranks.index(outcome.rank))

    suggestions = [study.ask(distributions).params for _ in range(count)]
    return [tuple(suggestion[key] for key in distributions) for suggestion in suggestions]


def _nearest(space: Space, candidates: list[Setting], targets: list[Setting]) -> list[Setting]:
    """Return a different candidate for each target: the nearest that is left."""
    chosen: list[Setting] = []
    for target in targets[: len(candidates)]:
        left = [setting for setting in candidates if setting not in chosen]
        chosen.append(min(left, key=partial(_distance, space, target)))
    return chosen


def _distance(space: Space, target: Setting, setting: Setting) -> float:
    total = 0
    for dimension, index, wanted in zip(space.dimensions, setting, target, strict=True):
        if index is not None and wanted is not None:
            is_ordered = dimension.order in (Order.NUMBERS, Order.LOSS)
            total += (index - wanted) ** 2 if is_ordered else index != wanted
    return total
