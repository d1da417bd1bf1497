"""This module keeps the candidates that a search has run, and judges them as `pick` does."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.search import close_calls
from launcher.search.problem import Problem
from launcher.search.sampling import Outcome
from launcher.search.trials import Lines, Trials
from results import units
from results.ranking.limits import Breach
from results.ranking.options import Option, Task, basis_of
from results.ranking.pick import Pick, Question, pick_for_task
from results.ranking.tasks import Basis
from results.store.records import Status
from results.store.secrets import Secrets
from results.tables.rows import number
from workloads.spec import BadInput

_RETIMING, _FEWEST_REPEATS = 3, 5  # a close call is timed again with so many times the repeats


@dataclass(frozen=True)
class Candidate:
    """A Candidate is one way to run the workload, as overrides."""

    setting: Lines
    layout: Lines = ()  # empty for one rank, and where the layout is a part of the setting
    batch: Lines = ()

    @property
    def lines(self) -> Lines:
        return *self.setting, *self.layout, *self.batch


def _only_noise_over(plainer: Option) -> Breach:
    return Breach(f"it gains nothing but noise over the plainer {plainer.point.id}", excess=1)


class Contest:
    """A Contest holds the candidates so far. Their rows compete, whatever keys they differ in."""

    def __init__(self, problem: Problem, question: Question, trials: Trials) -> None:
        self.problem, self.question, self.trials = problem, question, trials
        self.candidates: dict[Option, Candidate] = {}
        self.forecasts: dict[Option, Candidate] = {}  # of layouts that need more GPUs than there are
        self.base_layout: Lines = ()  # on which quality is measured: one rank, if the model fits there
        self.allows_one_rank = True
        self.retimed: set[Candidate] = set()
        self._options: dict[Candidate, list[Option]] = {}
        self._makers: dict[str, Candidate] = {}  # by point

    def run(self, candidates: Sequence[Candidate], purpose: str, budget_share: float = 1) -> bool:
        """Run these candidates and enter them. Return False if the budget did not allow all of them."""
        self._options |= {candidate: [] for candidate in candidates}
        rounds = self.trials.rounds
        complete = self.trials.run([candidate.lines for candidate in candidates], purpose, budget_share)
        self._read_rows()
        self._check([candidate for candidate in candidates if candidate.batch])
        if self.trials.rounds > rounds:
            best = self.pick().best
            progress = f"The best so far is {best.name}." if best else "No row is within the limits so far."
            self.trials.listener.say(progress)
        return complete

    def run_reference(self) -> None:
        """Run the reference on the base layout. It is no candidate if the command allows only lossy ones."""
        self.trials.run([(*self.problem.reference, *self.base_layout)], "Running the reference")
        self._read_rows()

    def retime(self, options: Sequence[Option]) -> bool:
        """Time these rows again with more repeats, unless that was done. Return whether any has a new row."""
        candidates = dict.fromkeys(self.candidate_of(option) for option in options if not option.forecast)
        runs = [self._retimed_lines(candidate) for candidate in candidates if candidate not in self.retimed]
        if not runs:
            return False
        self.retimed.update(candidates)
        self.trials.run(runs, "Timing close calls again")
        self._read_rows()
        self._check(list(candidates))
        return any(map(self.trials.options, runs))

    def _check(self, candidates: Sequence[Candidate]) -> None:
        """Run a second layout beside each row that is unchecked because its task does not fit on one rank."""
        runs = []
        for candidate in candidates:
            is_unchecked = any(option.kind == "unchecked" for option in self.options(candidate))
            if is_unchecked and (layout := self._other_layout(candidate)):
                other = replace(candidate, layout=layout)
                runs.append(self._retimed_lines(other) if candidate in self.retimed else other.lines)
        if runs:
            self.trials.run(runs, "Running a second layout to check against")
            self._read_rows()

    def _other_layout(self, candidate: Candidate) -> Lines | None:
        """Return the fastest other exact layout that ran a candidate's setting, and saves memory alike."""

        def task(one: Candidate) -> tuple[Lines, list[str]]:
            return one.setting, list(filter(self.problem.saves_memory, one.layout))

        latencies = {
            other.layout: option.latency_s
            for option, other in self.candidates.items()
            if option.eligible and option.point.exact and task(other) == task(candidate)
        }
        others = [layout for layout in latencies if layout and layout != candidate.layout]
        return min(others, key=latencies.__getitem__, default=None)

    def confirm(self, options: Sequence[Option]) -> bool:
        """Run these rows' lossy methods on the held-out prompts. Return False if the budget forbade it."""
        runs = [self._held_out_lines(option) for option in options]
        if self.base_layout:  # the reference does not fit on one rank, so a larger layout stands in for it
            runs.insert(0, (*self.problem.reference, *self.base_layout, *self.problem.held_out))
        complete = self.trials.run(runs, "Confirming quality on what the search has not seen")
        self._read_rows()
        return complete

    def options(self, candidate: Candidate) -> list[Option]:
        return self._options.get(candidate, [])

    def candidate_of(self, option: Option) -> Candidate:
        """Return the candidate that made a row. The option may date from before the rows were read again."""
        return self.forecasts[option] if option.forecast else self._makers[option.point.id]

    def lines_of(self, option: Option) -> Lines:
        """Return the overrides that make a row's point, with its repeats if it was timed again."""
        candidate = self.candidate_of(option)
        is_retimed = any(other.point == option.point for other in self._retimed_options(candidate))
        return self._retimed_lines(candidate) if is_retimed else candidate.lines

    def confirmation(self, option: Option) -> Option | None:
        """Return the row that ran this one's lossy methods on the held-out prompts, if there is one."""
        return next(iter(self.trials.options(self._held_out_lines(option))), None)

    def needs_confirmation(self, option: Option) -> bool:
        return option.lossy and bool(self.problem.held_out) and self.confirmation(option) is None

    def pick(self, confirmed_only: bool = False) -> Pick:
        """Return the best candidate so far. Unless `confirmed_only`, its quality may yet fail to hold."""
        options = [*self.candidates, *self.forecasts]
        if not self.allows_one_rank:
            options = [option for option in options if option.point.n_gpus > 1]
        options = [option for option in options if option.row["status"] != Status.SKIPPED]
        task = self.task(options)
        if not options:
            return Pick(task, None)

        def idle_methods(option: Option) -> Iterator[Breach]:
            if twin := close_calls.plainer_twin(option, options):  # even if that one misses a limit
                yield _only_noise_over(twin)

        question = replace(
            self.question, checks=(*self.question.checks, self._held_out_breaches, idle_methods)
        )
        answer = pick_for_task(task, question)
        if not (answer.best and self.problem.staged):
            return answer

        ranked = [answer.best, *answer.runners_up]
        able = [option for option in ranked if not (confirmed_only and self.needs_confirmation(option))]
        winner = close_calls.plainest_tie(able, question.ranker(task)) if able else None
        passed_over = ranked[: ranked.index(winner)] if winner else ranked

        def breaches(option: Option) -> Iterator[Breach]:
            if option not in passed_over:
                return
            if winner and (option in able or close_calls.is_tie(winner, option, question.ranker(task))):
                yield _only_noise_over(winner)
            else:
                yield Breach("the budget ran out before its quality was confirmed", excess=1)

        return pick_for_task(task, replace(question, checks=(*question.checks, breaches)))

    def task(self, options: list[Option]) -> Task:
        labels = self.problem.first.labels
        name = ", ".join(str(labels[key]) for key in ("workload", "model") if labels.get(key))
        return Task(name, {}, options, name)

    def outcome(self, option: Option) -> Outcome:
        """Judge a row of the first stage. If layouts are searched later, only quality and memory count."""
        if not option.eligible:
            refused = option.row["status"] == Status.SKIPPED and not option.point.skipped
            return Outcome(too_large=option.row["status"] == Status.OOM, refused=refused)
        limits = self.question.limits
        ranker = self.question.ranker(self.task([option]))
        quality = [*limits.quality_breaches(option), *self._held_out_breaches(option)]
        memory = list(limits.memory_breaches(option))
        breaches = quality + memory if self.problem.staged else self.question.breaches(option, ranker)
        if self.problem.staged and not quality and not self._any_fits_memory():
            breaches = []  # a later stage will have to bring the memory down
        excess = math.prod(breach.excess for breach in breaches) if breaches else 0
        too_lossy = option.lossy and any(breach.relaxed for breach in quality)
        idle = option.lossy and number(option.row, "reference_error") == 0
        return Outcome(ranker.score(option.row).value, excess, too_lossy, bool(memory), idle=idle)

    def has_quality(self, option: Option) -> bool:
        """Return whether a row meets the limits on quality, in its confirmation too if it has had one."""
        return not (self.question.limits.quality_breaches(option) or any(self._held_out_breaches(option)))

    def _any_fits_memory(self) -> bool:
        limits = self.question.limits
        return any(
            option.eligible
            and not limits.quality_breaches(option)
            and not any(limits.memory_breaches(option))
            for option in self.candidates
        )

    def _retimed_lines(self, candidate: Candidate) -> Lines:
        repeats = max(_RETIMING * self.problem.first.config["repeats"], _FEWEST_REPEATS)
        return *candidate.lines, f"repeats={repeats}"

    def _retimed_options(self, candidate: Candidate) -> list[Option]:
        """Return the longer timing that takes the first one's place, unless its length was its undoing."""
        retimed = self.trials.options(self._retimed_lines(candidate)) if candidate in self.retimed else []
        return [option for option in retimed if option.row["status"] != Status.TIMEOUT]

    def _held_out_lines(self, option: Option) -> Lines:
        candidate = self.candidate_of(option)
        layout = self.base_layout if option.point.exact else candidate.layout
        return *candidate.setting, *layout, *self.problem.held_out

    def _held_out_breaches(self, option: Option) -> Iterator[Breach]:
        confirmation = self.confirmation(option) if option.lossy and self.problem.held_out else None
        if confirmation is None:
            return
        if not confirmation.eligible:
            yield Breach(f"its confirmation {confirmation.point.id} is {confirmation.kind}")
            return
        for breach in self.question.limits.quality_breaches(confirmation):
            yield replace(breach, text=f"in its confirmation {confirmation.point.id}, {breach.text}")

    def named(self, option: Option, candidate: Candidate) -> Option:
        """Return the option under a name that shows the values which the search chose for it."""
        return replace(option, name=f"{option.point.id} {self.chosen_values(candidate)}".rstrip())

    def chosen_values(self, candidate: Candidate) -> str:
        """Return a candidate's overrides as text, without its layout and the keys that have one value."""
        constant = {one.lines[0] for one in self.problem.space.dimensions if len(one.lines) == 1}
        savers = [line for line in candidate.layout if self.problem.saves_memory(line)]
        shown = [line for line in (*candidate.setting, *savers, *candidate.batch) if line not in constant]
        return Secrets(os.environ).censor(" ".join(line.lstrip("+") for line in shown), shown)

    def _read_rows(self) -> None:
        """Read every candidate's rows again, as a later row may have become an earlier one's reference."""
        self.candidates = {}
        by_point: dict[str, Option] = {}  # two candidates may make the same point
        for candidate in self._options:
            self._options[candidate] = []
            for option in self._retimed_options(candidate) or self.trials.options(candidate.lines):
                named = by_point.setdefault(option.point.id, self.named(option, candidate))
                self.candidates.setdefault(named, self._makers.setdefault(option.point.id, candidate))
                self._options[candidate].append(named)
        self.question.limits.require_columns(list(self.candidates))
        self._require_memory_figure()
        self._require_same_code()

    def _require_memory_figure(self) -> None:
        ran = [option for option in self.candidates if option.eligible]
        if self.question.limits.max_memory and ran and all(math.isnan(option.card_bytes) for option in ran):
            raise BadInput(
                "--max-memory needs each run's peak memory, and this workload reports none; leave the option "
                "out, or read a program's figure with +workload.patterns.peak_memory_bytes=REGEX"
            )

    def _require_same_code(self) -> None:
        basis = Basis()
        for option in self.candidates:
            if option.eligible:
                version = Basis(basis_of(option).code)
                if edited := basis.differing(version):
                    raise BadInput(
                        f"{units.listed(edited, 3)} changed between the runs in {self.trials.folder.path}, "
                        "so they cannot be compared; start again with another out=DIR"
                    )
                basis.absorb(version)
