"""This module leads a search through its stages: settings, layouts, batch sizes, and the confirmation."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from launcher.backends.standby import Standby
from launcher.monitor.progress import Listener
from launcher.search import close_calls, sampling
from launcher.search.budget import Budget
from launcher.search.contest import Candidate, Contest
from launcher.search.forecasts import Forecasts
from launcher.search.layouts import LayoutSearch
from launcher.search.problem import Problem
from launcher.search.sampling import Outcome
from launcher.search.space import Dimension, Setting, Space
from launcher.search.trials import Planner, Trials
from results import units
from results.ranking.options import Option
from results.ranking.pick import Pick, Question
from results.store.folder import SweepFolder
from results.store.records import Status
from results.tables.rows import NEEDS_MORE_RANKS, is_too_large_to_decode

_SETTINGS_SHARE = 0.6  # of the budget, if layouts and a confirmation must follow
_SETTINGS_IN_A_JOB, _CONFIRMED_IN_A_JOB = 6, 2  # under a scheduler. Local ranks take one at a time
_MOST_RETIMED = 6  # rows, beside those near the latency limit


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

        def open_forecast(planner: Planner) -> Trials:
            return Trials(planner, SweepFolder(folder.path / "forecast"), budget, listener, stack, standby)

        trials = Trials(problem.planner, folder, budget, listener, stack, standby)
        contest, forecasts = Contest(problem, question, trials), Forecasts(problem, open_forecast)
        if problem.staged:
            _search_in_stages(contest, LayoutSearch(contest, forecasts))
        else:
            _search_settings(contest)
            _enter_earlier_rows(contest)
        answer = contest.pick(confirmed_only=True)
        answer = replace(answer, remarks=[*answer.remarks, *dict.fromkeys(forecasts.notes)])
        outcomes = _outcomes(contest)
        space = contest.problem.space
        left = len(sampling.open_settings(space, outcomes))
        return Answer(contest, answer, len(outcomes), len(space.settings) - len(outcomes) - left)


def _search_in_stages(contest: Contest, layouts: LayoutSearch) -> None:
    """Find the best settings on one rank, and only then run those on more ranks and larger batches."""
    plain = contest.problem.plain
    contest.allows_one_rank = 1 in layouts.layouts(plain)
    _try_speedup(contest)
    _search_settings(contest)
    if _needs_more_ranks(contest):
        contest.base_layout = layouts.find_base(plain) or ()
        if contest.base_layout:
            _try_speedup(contest)
            contest.run_reference()
            _search_settings(contest)
    while True:  # a new timing or a failed confirmation may make other runs worth while
        for finalist in _finalists(contest):
            layouts.search(finalist)
        layouts.search_batch_sizes()
        answer = contest.pick()
        ranked = [answer.best, *answer.runners_up] if answer.best else []
        near_limit = close_calls.near_limit(answer, contest.question.limits.max_latency)
        if contest.retime([*near_limit, *_contenders(contest, ranked)]):
            continue
        if not (answer.best and contest.needs_confirmation(answer.best) and contest.confirm([answer.best])):
            return


def _enter_earlier_rows(contest: Contest) -> None:
    """Enter the settings that only an earlier command ran. Under other limits, Optuna takes another path."""
    space = contest.problem.space
    candidates = (Candidate(space.lines(setting)) for setting in space.settings)
    earlier = [
        one for one in candidates if not contest.options(one) and contest.trials.ran_earlier(one.lines)
    ]
    if earlier:
        contest.run(earlier, "Completing the rows of an earlier search")


def _try_speedup(contest: Contest) -> None:
    """Run the plainest setting with and without the problem's speedup. If it pays, all settings get it."""
    problem = contest.problem
    if not problem.speedup:
        return
    plain = Candidate(problem.plain, contest.base_layout)
    faster = replace(plain, setting=(*plain.setting, *problem.speedup))
    contest.run([plain, faster], f"Trying {' '.join(problem.speedup)}")
    ran = [option for one in (plain, faster) for option in contest.options(one) if option.eligible]
    if ran and contest.candidate_of(min(ran, key=lambda option: option.latency_s)) == faster:
        fixed = [Dimension(line.partition("=")[0], (line,)) for line in problem.speedup]
        contest.problem = replace(problem, space=Space([*problem.space.dimensions, *fixed]), speedup=())


def _search_settings(contest: Contest) -> None:
    """Run settings on the base layout until no other could win, and confirm the best one's quality."""
    problem, budget = contest.problem, contest.trials.budget
    space = problem.space
    most = len(space.settings) if budget.text else sampling.most_runs(space)
    budget_share = _SETTINGS_SHARE if problem.staged else 1
    at_once, confirmed_at_once = (1, 1) if problem.devices else (_SETTINGS_IN_A_JOB, _CONFIRMED_IN_A_JOB)
    may_search = True
    while True:
        outcomes = _outcomes(contest)
        if outcomes and (_needs_more_ranks(contest) or _all_failed(contest)):
            return
        room = most - len(outcomes) if may_search else 0
        if settings := sampling.propose(space, outcomes, room, at_once) if room > 0 else []:
            candidates = [Candidate(space.lines(setting), contest.base_layout) for setting in settings]
            values = contest.chosen_values(candidates[0]) if len(candidates) == 1 else ""
            purpose = f"Trying {values or units.counted(len(settings), 'setting')}"
            may_search = contest.run(candidates, purpose, budget_share)
            continue
        if not problem.staged:
            return
        passing = _passing(contest)
        if passing and contest.needs_confirmation(passing[0]):
            leaders = filter(contest.needs_confirmation, passing[:confirmed_at_once])
            if not contest.confirm(list(leaders)):
                return
        elif not (may_search and contest.retime(_contenders(contest, passing))):
            return


def _contenders(contest: Contest, ranked: list[Option]) -> list[Option]:
    if not ranked or len(contest.retimed) >= _MOST_RETIMED:
        return []
    return close_calls.contenders(ranked, contest.question.ranker(contest.task(ranked)))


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
    options = [option for option in _base_options(contest).values() if option.eligible]
    return _ranked(contest, [option for option in options if not contest.outcome(option).excess])


def _ranked(contest: Contest, options: list[Option]) -> list[Option]:
    """Return the rows from the best to the worst. The plainest of those that tie for best comes first."""
    if not options:
        return []
    ranker = contest.question.ranker(contest.task(options))
    ranked = sorted(options, key=lambda option: ranker.order(option.row))
    return list(dict.fromkeys([close_calls.plainest_tie(ranked, ranker), *ranked]))


def _finalists(contest: Contest) -> list[Option]:
    """Return the fastest setting of enough quality. If it needs too much memory, add one that needs less."""
    options = [option for option in _base_options(contest).values() if option.eligible]
    ranked = _ranked(contest, list(filter(contest.has_quality, options)))
    if not ranked:
        return []
    fitting = (option for option in ranked if not any(contest.question.limits.memory_breaches(option)))
    leaner = next(fitting, min(ranked, key=lambda option: option.card_bytes))
    return list(dict.fromkeys([ranked[0], leaner]))


def _needs_more_ranks(contest: Contest) -> bool:
    """Return whether the plainest setting, which quality is measured against, is too much for one rank."""
    if not contest.problem.staged or contest.base_layout:
        return False
    plain = _base_options(contest).get(contest.problem.space.settings[0])
    return bool(plain and (plain.row["status"] in NEEDS_MORE_RANKS or is_too_large_to_decode(plain.row)))


def _all_failed(contest: Contest) -> bool:
    """Return whether every run so far has crashed, in which case more of them would only waste time."""
    statuses = {option.row["status"] for option in contest.candidates} - {Status.SKIPPED}
    return statuses == {Status.FAILED}
