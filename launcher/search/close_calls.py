"""This module keeps timing noise from deciding a search. It finds close calls, and settles ties."""

from collections.abc import Sequence

from results.ranking.options import Option
from results.ranking.pick import Pick
from results.ranking.ranker import Ranker, interval
from results.tables.rows import number

NEGLIGIBLE = 0.02  # a gain of this share is not worth a lossy method, or another run
_UNKNOWN_NOISE = 0.1  # of a row that was timed once
_MOST_NOISE = 0.15  # one slow repeat widens an interval, but hardly moves the median
_MOST_RIVALS = 2


def plainest_tie(ranked: Sequence[Option], ranker: Ranker) -> Option:
    """Return the row with the fewest lossy methods among the first and those that are as good as it."""
    tied = [option for option in ranked if is_tie(option, ranked[0], ranker)]
    return min(tied, key=lambda option: len(option.point.lossy))


def is_tie(option: Option, better: Option, ranker: Ranker) -> bool:
    return _gap(option, better, ranker) <= NEGLIGIBLE or _is_twin(option, better)


def plainer_twin(option: Option, options: Sequence[Option]) -> Option | None:
    """Return a row that did the same work as this one with fewer lossy methods, if there is one."""
    plainer = (one for one in options if one.eligible and len(one.point.lossy) < len(option.point.lossy))
    return next((one for one in plainer if _is_twin(option, one)), None)


def contenders(ranked: Sequence[Option], ranker: Ranker) -> list[Option]:
    """Return the first row and its nearest rivals, if their timings are too noisy to order them."""
    rivals: list[Option] = []
    for option in ranked[1:]:
        noise = min(max(_noise(option), _noise(ranked[0])), _MOST_NOISE)
        is_close = noise > NEGLIGIBLE and _gap(option, ranked[0], ranker) < noise
        if is_close and not any(_is_twin(option, other) for other in (ranked[0], *rivals)):
            rivals.append(option)
    return [ranked[0], *rivals[:_MOST_RIVALS]] if rivals else []


def near_limit(pick: Pick, max_latency: float | None) -> list[Option]:
    """Return the winner, and the rows that missed only the latency limit, if noise may have decided that."""
    if max_latency is None:
        return []
    options = [pick.best] if pick.best else []
    for option, breaches in pick.rejected:
        if option.wait_s > max_latency and len(breaches) == 1:
            options.append(option)
    near = [option for option in options if abs(option.wait_s - max_latency) < margin_s(option)]
    return near[:_MOST_RIVALS]


def margin_s(option: Option) -> float:
    """Return how far from a row's latency a limit must be, for noise not to decide whether it is met."""
    return min(_noise(option), _MOST_NOISE) * option.latency_s


def _gap(option: Option, best: Option, ranker: Ranker) -> float:
    return ranker.score(option.row).value / ranker.score(best.row).value - 1


def _noise(option: Option) -> float:
    """Return the width of a row's interval, as a share of its latency."""
    if option.forecast:
        return 0
    if option.point.config["repeats"] == 1:
        return _UNKNOWN_NOISE
    low, high = interval(option.row)
    return (high - low) / option.latency_s


def _is_twin(option: Option, other: Option) -> bool:
    """Return whether two rows differ only in lossy methods that left their outputs the same.

    Such methods skipped no work, so any difference in time is noise.
    """
    ours, theirs = option.point, other.point
    lossy = {key.partition(".")[0] for key in (*ours.lossy, *theirs.lossy)} - {"workload"}
    others = ours.config.keys() - lossy - {"repeats"}  # one of the two may have been timed again
    same_otherwise = all(ours.config[key] == theirs.config[key] for key in others)
    return same_otherwise and number(option.row, "reference_error") == number(other.row, "reference_error")
