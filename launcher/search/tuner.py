"""This module leads a search through its stages: settings, layouts, batch sizes, and the confirmation."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

from launcher.backends.standby import Standby
from launcher.monitor.progress import Listener
from launcher.search import sampling
from launcher.search.budget import Budget
from launcher.search.contest import Candidate, Contest
from launcher.search.layouts import LayoutSearch
from launcher.search.problem import Problem
from launcher.search.sampling import Outcome
from launcher.search.space import Setting
from launcher.search.trials import Trials
from results import units
from results.ranking.options import Option
from results.ranking.pick import Pick, Question
from results.store.folder import SweepFolder
from results.store.records import Status
from results.tables.rows import NEEDS_MORE_RANKS

_SETTINGS_SHARE = 0.6  # of the budget, if layouts and a confirmation must follow
_CONFIRMED_AT_ONCE = 2


@dataclass(frozen=True)
class Answer:
    """An Answer is the result of a search."""

    contest: Contest
    pick: Pick
    tried: int  # settings that ran
    ruled_out: int  # settings that did not run, because the others showed that they could not win


def tune(problem: Problem, question: Question, budget: Budget, listener: Listener) -> Answer:
    """Search for the best candidate within the limits. The rows that the folder already has are reused."""
    folder = SweepFolder(str(problem.planner.request.settings.out))
    standby = Standby()  # one for both folders, so that a forecast frees the GPUs of the waiting ranks
    with ExitStack() as stack:

        @cache
        def open_forecast() -> Trials:
            planner = problem.planner
            fixed = {key: axis for key, axis in planner.fixed.items() if not key.startswith("launcher")}
            planner = replace(planner, fixed=fixed).with_fixed(["launcher=forecast"])
            return Trials(planner, SweepFolder(folder.path / "forecast"), budget, listener, stack, standby)

        contest = Contest(
            problem, question, Trials(problem.planner, folder, budget, listener, stack, standby)
        )
        layouts = LayoutSearch(contest, open_forecast)
        if problem.staged:
            _search_in_stages(contest, layouts)
        else:
            _search_settings(contest)
        answer = contest.pick(confirmed_only=True)
        answer = replace(answer, remarks=[*answer.remarks, *dict.fromkeys(layouts.notes)])
        outcomes = _outcomes(contest)
        left = len(sampling.open_settings(problem.space, outcomes))
        return Answer(contest, answer, len(outcomes), len(problem.space.settings) - len(outcomes) - left)


def _search_in_stages(contest: Contest, layouts: LayoutSearch) -> None:
    """Find the best settings on one rank, and only then run those on more ranks and larger batches."""
    space = contest.problem.space
    plain = space.lines(space.settings[0])
    contest.allows_one_rank = 1 in layouts.layouts(plain)
    _search_settings(contest)
    if _needs_more_ranks(contest):
        contest.base_layout = layouts.find_base(plain) or ()
        if contest.base_layout:
            _search_settings(contest)
    for finalist in _finalists(contest):
        layouts.search(finalist)
    layouts.search_batch_sizes()
    while (best := contest.pick().best) and contest.needs_confirmation(best):
        if not contest.confirm([best]):
            break


def _search_settings(contest: Contest) -> None:
    """Run settings on the base layout until no other could win, and confirm the best one's quality."""
    problem, budget = contest.problem, contest.trials.budget
    space = problem.space
    most = len(space.settings) if budget.text else sampling.most_runs(space)
    budget_share = _SETTINGS_SHARE if problem.staged else 1
    may_search = True
    while True:
        outcomes = _outcomes(contest)
        if outcomes and (_needs_more_ranks(contest) or _all_failed(contest)):
            return
        room = most - len(outcomes) if may_search else 0
        if settings := sampling.propose(space, outcomes, room) if room > 0 else []:
            candidates = [Candidate(space.lines(setting), contest.base_layout) for setting in settings]
            purpose = f"Trying {units.counted(len(settings), 'setting')}"
            may_search = contest.run(candidates, purpose, budget_share)
            continue
        leaders = _passing(contest)[:_CONFIRMED_AT_ONCE]
        if not (leaders and contest.needs_confirmation(leaders[0])):
            return
        if not contest.confirm([option for option in leaders if contest.needs_confirmation(option)]):
            return


def _base_options(contest: Contest) -> dict[Setting, Option]:
    """Return the best row on the base layout for each setting that has run."""
    space = contest.problem.space
    found = {}
    for setting in space.settings:
        if options := contest.options(Candidate(space.lines(setting), contest.base_layout)):
            found[setting] = min(options, key=lambda option: contest.outcome(option).rank)
    return found


def _outcomes(contest: Contest) -> dict[Setting, Outcome]:
    return {setting: contest.outcome(option) for setting, option in _base_options(contest).items()}


def _passing(contest: Contest) -> list[Option]:
    """Return the rows on the base layout that meet the first stage's limits, the best first."""
    outcomes = {option: contest.outcome(option) for option in _base_options(contest).values()}
    passing = [option for option, outcome in outcomes.items() if option.eligible and not outcome.excess]
    return sorted(passing, key=lambda option: outcomes[option].score)


def _finalists(contest: Contest) -> list[Option]:
    """Return the fastest setting that passed, and also the leanest if the fastest needs too much memory."""
    passing = _passing(contest)
    limits = contest.question.limits
    if not passing:
        return []
    finalists = [passing[0]]
    leanest = min(passing, key=lambda option: option.card_bytes)
    if any(limits.memory_breaches(passing[0])) and leanest is not passing[0]:
        finalists.append(leanest)
    return finalists


def _needs_more_ranks(contest: Contest) -> bool:
    """Return whether the plainest setting, which quality is measured against, is too much for one rank."""
    if not contest.problem.staged or contest.base_layout:
        return False
    plain = _base_options(contest).get(contest.problem.space.settings[0])
    return plain is not None and plain.row["status"] in NEEDS_MORE_RANKS


def _all_failed(contest: Contest) -> bool:
    """Return whether every run so far has crashed, in which case more of them would only waste time."""
    statuses = {option.row["status"] for option in contest.candidates} - {Status.SKIPPED}
    return statuses == {Status.FAILED}
