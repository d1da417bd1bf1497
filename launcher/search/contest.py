"""This module keeps the candidates that a search has run, and judges them as `pick` does."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
from workloads.spec import BadInput


@dataclass(frozen=True)
class Candidate:
    """A Candidate is one way to run the workload, as overrides."""

    setting: Lines
    layout: Lines = ()  # empty for one rank, and where the layout is a part of the setting
    batch: Lines = ()

    @property
    def lines(self) -> Lines:
        return *self.setting, *self.layout, *self.batch


class Contest:
    """A Contest holds the candidates so far. Their rows compete, whatever keys they differ in."""

    def __init__(self, problem: Problem, question: Question, trials: Trials) -> None:
        self.problem, self.question, self.trials = problem, question, trials
        self.candidates: dict[Option, Candidate] = {}
        self.forecasts: dict[Option, Candidate] = {}  # of layouts that need more GPUs than there are
        self.base_layout: Lines = ()  # on which quality is measured: one rank, if the model fits there
        self.allows_one_rank = True
        self._options: dict[Candidate, list[Option]] = {}

    def run(self, candidates: Sequence[Candidate], purpose: str, budget_share: float = 1) -> bool:
        """Run these candidates and enter them. Return False if the budget did not allow all of them."""
        self._options |= {candidate: [] for candidate in candidates}
        rounds = self.trials.rounds
        complete = self.trials.run([candidate.lines for candidate in candidates], purpose, budget_share)
        self._read_rows()
        if self.trials.rounds > rounds:
            best = self.pick().best
            progress = f"The best so far is {best.name}." if best else "No row is within the limits so far."
            self.trials.listener.say(progress)
        return complete

    def confirm(self, options: Sequence[Option]) -> bool:
        """Run these rows' lossy methods on the held-out prompts. Return False if the budget forbade it."""
        runs = [self._held_out_lines(option) for option in options]
        if self.base_layout:  # the reference does not fit on one rank, so a larger layout stands in for it
            plain = self.problem.space.lines(self.problem.space.settings[0])
            runs.insert(0, (*plain, *self.base_layout, *self.problem.held_out))
        complete = self.trials.run(runs, "Confirming quality on what the search has not seen")
        self._read_rows()
        return complete

    def options(self, candidate: Candidate) -> list[Option]:
        return self._options.get(candidate, [])

    def candidate_of(self, option: Option) -> Candidate:
        """Return the candidate that made a row. The option may date from before the rows were read again."""
        entered = self.forecasts if option.forecast else self.candidates
        return next(candidate for other, candidate in entered.items() if other.point.id == option.point.id)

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
        checks = [*self.question.checks, self._held_out_breaches]
        if confirmed_only:
            checks.append(self._unconfirmed_breaches)
        return pick_for_task(task, replace(self.question, checks=tuple(checks)))

    def task(self, options: list[Option]) -> Task:
        labels = self.problem.first.labels
        name = ", ".join(str(labels[key]) for key in ("workload", "model") if labels.get(key))
        return Task(name, {}, options, name)

    def outcome(self, option: Option) -> Outcome:
        """Judge a row of the first stage. If layouts are searched later, only quality and memory count."""
        if not option.eligible:
            return Outcome(too_large=option.row["status"] == Status.OOM)
        limits = self.question.limits
        ranker = self.question.ranker(self.task([option]))
        quality = [*limits.quality_breaches(option), *self._held_out_breaches(option)]
        memory = list(limits.memory_breaches(option))
        breaches = quality + memory if self.problem.staged else self.question.breaches(option, ranker)
        if self.problem.staged and not quality and not self._any_fits_memory():
            breaches = []  # more ranks will have to bring the memory down
        excess = math.prod(breach.excess for breach in breaches) if breaches else 0
        too_lossy = option.lossy and any(breach.relaxed for breach in quality)
        return Outcome(ranker.score(option.row).value, excess, too_lossy, bool(memory))

    def _any_fits_memory(self) -> bool:
        limits = self.question.limits
        return any(
            option.eligible
            and not limits.quality_breaches(option)
            and not any(limits.memory_breaches(option))
            for option in self.candidates
        )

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

    def _unconfirmed_breaches(self, option: Option) -> Iterator[Breach]:
        if self.needs_confirmation(option) and not self.question.limits.breaches(option):
            yield Breach("the budget ran out before its quality was confirmed", excess=1)

    def named(self, option: Option, candidate: Candidate) -> Option:
        """Return the option under a name that shows the values which the search chose for it."""
        constant = {one.lines[0] for one in self.problem.space.dimensions if len(one.lines) == 1}
        savers = [line for line in candidate.layout if line in self.problem.memory_savers]
        shown = [line for line in (*candidate.setting, *savers, *candidate.batch) if line not in constant]
        name = " ".join([option.point.id, *(line.lstrip("+") for line in shown)])
        return replace(option, name=Secrets(os.environ).censor(name, shown))

    def _read_rows(self) -> None:
        """Read every candidate's rows again, as a later row may have become an earlier one's reference."""
        self.candidates = {}
        by_point: dict[str, Option] = {}  # two candidates may make the same point
        for candidate in self._options:
            self._options[candidate] = []
            for option in self.trials.options(candidate.lines):
                named = by_point.setdefault(option.point.id, self.named(option, candidate))
                self.candidates.setdefault(named, candidate)
                self._options[candidate].append(named)
        self.question.limits.require_columns(list(self.candidates))
        self._require_same_code()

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
