"""This module searches the layouts, the GPU counts and the batch sizes for the settings that passed."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from launcher.export import targets
from launcher.search.contest import Candidate, Contest
from launcher.search.forecasts import Forecasts
from launcher.search.trials import Lines
from parallel.layout import AXES, Axis, Layout
from results import units
from results.ranking.options import Option
from results.ranking.ranker import KINDS, Ranker
from results.store.records import Point, Status
from results.tables.rows import is_too_large_to_decode
from workloads.registry import config_of
from workloads.spec import BadInput

_FINALISTS = 3  # the layouts that run on each number of GPUs, if a forecast has ranked them
_BEST_EFFICIENCY = 1.1  # more ranks can scale a little better than linearly, through their caches
_SHARDED = "parallel.fsdp=true"

Layouts = dict[int, list[Lines]]  # by their number of ranks


class LayoutSearch:
    """A LayoutSearch runs a setting on as few layouts as it takes to find the best one."""

    def __init__(self, contest: Contest, forecasts: Forecasts) -> None:
        self.contest, self.problem = contest, contest.problem
        self._forecasts = forecasts

    def layouts(self, setting: Lines, short_of_memory: bool = False) -> Layouts:
        """Return the layouts that may run a setting. Raise `BadInput` if the user's keys allow none."""
        problem, given = self.problem, self.problem.layout_keys
        lines = list(setting)
        if "parallel" not in given:
            lines.append("parallel=all")
        if not {"degree", "n_gpus"} & set(given):
            lines.append(f"n_gpus={','.join(map(str, problem.gpu_counts))}")
        if short_of_memory and "parallel.fsdp" not in given:
            lines.append("parallel.fsdp=false,true")
        planned = replace(problem.planner, fixed=problem.planner.fixed | given).points(lines)
        most = self.contest.question.limits.max_gpus or math.inf
        points = [point for point in planned if not point.skipped and point.n_gpus <= most]
        if not points:
            reason = next((point.skipped for point in planned if point.skipped), f"--max-gpus is {most}")
            raise BadInput(f"no layout that the command allows can run: {reason}")
        if "parallel" not in given:
            points = [point for point in points if self._is_worth_adding(point)] or points

        found: Layouts = defaultdict(list)
        for point in points:
            found[point.n_gpus].append(_lines_of(config_of(point).layout))
        return {count: list(dict.fromkeys(found[count])) for count in sorted(found)}

    def _is_worth_adding(self, point: Point) -> bool:
        target = self.problem.target
        return point.exact and not (target and targets.why_not(target, point, {}, []))

    def find_base(self, setting: Lines) -> Lines | None:
        """Return the smallest layout that can run a setting which is too large for one rank.

        A method that saves memory comes last, as it may change which settings are the fastest.
        """
        for count, layouts in self.layouts(setting, short_of_memory=True).items():
            if count > 1 and self._can_measure(count):
                candidates = [Candidate(setting, layout) for layout in layouts]
                if not self.contest.run(candidates, f"Looking for a layout that fits on {count} ranks"):
                    return None
                if best := next(filter(_ran_whole, self._fastest_first(candidates)), None):
                    return self.contest.candidate_of(best).layout
        return self._save_memory(Candidate(setting), _ran_whole)

    def search(self, finalist: Option) -> None:
        """Run the finalist's setting on the GPU counts that could beat the best row so far."""
        contest = self.contest
        setting = contest.candidate_of(finalist).setting
        short_of_memory = bool(contest.base_layout) or not self._fits(finalist)
        layouts = self.layouts(setting, short_of_memory)
        counts = [count for count in layouts if self._can_measure(count)]
        goal = contest.question.goal(contest.task([finalist]))
        for count in reversed(counts) if goal == "latency" else counts:
            best = contest.pick().best
            # A task that is too large for one rank is checked by a second layout.
            best = None if best and best.kind == "unchecked" else best
            if goal == "cost" and best and self._is_cheapest(best, finalist, count):
                break
            # If nothing fits, the largest count runs all the same, to show how far to relax the limit.
            if self._could_win(finalist, count, best, goal) or (best is None and count == counts[-1]):
                self._try_layouts(finalist, [Candidate(setting, layout) for layout in layouts[count]], count)
        if contest.pick().best is None and len(counts) < len(layouts):
            beyond = [layout for count in layouts if count not in counts for layout in layouts[count]]
            self._enter_forecasts(finalist, [Candidate(setting, layout) for layout in beyond])

    def _try_layouts(self, finalist: Option, candidates: list[Candidate], count: int) -> None:
        """Run the most promising layouts of one GPU count. If none fits in memory, make one of them fit."""
        chosen = self._shortlist(finalist, candidates)
        if not self.contest.run(chosen, f"Trying layouts on {units.counted(count, 'rank')}"):
            return
        ran = self._fastest_first(chosen)
        statuses = {option.row["status"] for one in chosen for option in self.contest.options(one)}
        if (ran or Status.OOM in statuses) and not any(map(self._fits, ran)):
            order = [*map(self.contest.candidate_of, ran), *candidates]
            if plain := next((one for one in order if _SHARDED not in one.layout), None):
                self._save_memory(plain, self._fits)

    def _save_memory(self, candidate: Candidate, fits: Callable[[Option], bool]) -> Lines | None:
        """Bisect each method that saves memory for its least value that fits, and return that layout."""
        for lines in self.problem.memory_savers:
            found = None
            while lines:
                middle = (len(lines) - 1) // 2
                trial = replace(candidate, layout=(*candidate.layout, lines[middle]))
                if not self.contest.run([trial], f"Trying {lines[middle]}, as memory is short"):
                    break
                options = self.contest.options(trial)
                if any(map(fits, options)):
                    found, lines = trial.layout, lines[:middle]
                elif any(option.eligible or option.row["status"] == Status.OOM for option in options):
                    lines = lines[middle + 1 :]
                else:  # it went wrong for another reason than memory
                    break
            if found:
                return found
        return None

    def _fits(self, option: Option) -> bool:
        return option.eligible and not any(self.contest.question.limits.memory_breaches(option))

    def _fastest_first(self, candidates: list[Candidate]) -> list[Option]:
        ran = [option for one in candidates for option in self.contest.options(one) if option.eligible]
        return sorted(ran, key=lambda option: option.latency_s)

    def _is_slowed(self, option: Option) -> bool:
        """Return whether a row pays for saving memory, which more ranks may not have to."""
        return any(map(self.problem.saves_memory, self.contest.candidate_of(option).layout))

    def _is_cheapest(self, best: Option, finalist: Option, count: int) -> bool:
        """Return whether the finalist cannot undercut the best row on `count` ranks. More ranks cost more."""
        is_cheaper = best.gpu_seconds <= finalist.gpu_seconds and not self._is_slowed(finalist)
        if is_cheaper and count > finalist.point.n_gpus:
            return True
        same_setting = self.contest.candidate_of(best).setting == self.contest.candidate_of(finalist).setting
        return same_setting and best.point.n_gpus < count and not self._is_slowed(best)

    def _could_win(self, finalist: Option, count: int, best: Option | None, goal: str) -> bool:
        """Return whether perfect scaling to `count` ranks would meet the latency limit and beat the best."""
        if self._is_slowed(finalist):
            return True
        ideal_s = finalist.latency_s * finalist.point.n_gpus / count / _BEST_EFFICIENCY
        limit = self.contest.question.limits.max_latency
        # A VAE that is spread over the ranks gets faster with them too.
        unsplit_s = 0 if config_of(finalist.point).parallel.vae else finalist.wait_s - finalist.latency_s
        if limit and ideal_s + unsplit_s > limit:
            return False
        return not (goal == "latency" and best and ideal_s >= best.latency_s)

    def search_batch_sizes(self) -> None:
        """Try larger batches on the best row, for as long as each one becomes the best."""
        contest = self.contest
        best = contest.pick().best
        if best is None or best.forecast or contest.question.goal(contest.task([best])) != "cost":
            return
        for line in self.problem.batch_sizes:
            candidate = replace(contest.candidate_of(best), batch=(line,))
            contest.run([candidate], f"Trying {line.lstrip('+')}")
            best = contest.pick().best
            if best is None or contest.candidate_of(best) != candidate:
                return

    def _can_measure(self, count: int) -> bool:
        return self.problem.devices is None or count <= self.problem.devices

    def _shortlist(self, finalist: Option, candidates: list[Candidate]) -> list[Candidate]:
        """Return the layouts of one GPU count that a forecast puts first, or all of them if they are few."""
        if len(candidates) <= _FINALISTS + 1:
            return candidates
        forecasts = self._forecasts.of(candidates, finalist)
        ranked = [option for option in forecasts if option.eligible]
        ranked.sort(key=lambda option: Ranker().order(option.row))
        fitting = [option for option in ranked if option.kind in KINDS and self._fits(option)]
        # A forecast of memory may be a little off, so if none fits, the leanest layouts get their chance.
        chosen = fitting or sorted(ranked, key=lambda option: option.card_bytes)
        return [forecasts[option] for option in chosen[:_FINALISTS]] or candidates

    def _enter_forecasts(self, finalist: Option, candidates: list[Candidate]) -> None:
        """Enter the forecasts of the layouts that need more GPUs than this machine has."""
        contest = self.contest
        entered = set(contest.forecasts.values())
        for option, candidate in self._forecasts.of(candidates, finalist).items():
            if option.point.exact and candidate not in entered:
                row = dict(option.row)
                if finalist.end_to_end_s and row["status"] == Status.OK:
                    row["end_to_end_s"] = option.latency_s + finalist.wait_s - finalist.latency_s
                option = replace(contest.named(option, candidate), row=row, quality_from=finalist)
                contest.forecasts[option] = candidate


def _lines_of(layout: Layout) -> Lines:
    """Return the overrides that ask for exactly this layout."""
    if not layout.degrees:
        return ()
    # Degrees of 1 are written too, because planning is much faster for overrides that name the same keys.
    axes = [axis for axis in AXES if axis != Axis.FSDP or layout.fsdp > 1]
    lines = [f"parallel.{axis}={getattr(layout, axis)}" for axis in axes]
    for option in ("sync_mode", "num_patches", "warmup_steps"):
        if value := getattr(layout, option):
            lines.append(f"parallel.{option}={value}")
    if layout.shard_weights:
        lines.append(_SHARDED)
    return tuple(lines)


def _ran_whole(option: Option) -> bool:
    return option.eligible and not is_too_large_to_decode(option.row)
