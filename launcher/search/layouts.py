"""This module searches the layouts, the GPU counts and the batch sizes for the settings that passed."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from launcher.export import targets
from launcher.search.contest import Candidate, Contest
from launcher.search.trials import Lines, Trials
from parallel.layout import AXES, Axis, Layout
from results import units
from results.ranking.options import Option
from results.ranking.ranker import KINDS, Ranker
from results.store.records import Point, Status
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput

_FINALISTS = 3  # the layouts that run on each number of GPUs, if a forecast has ranked them
_BEST_EFFICIENCY = 1.1  # more ranks can scale a little better than linearly, through their caches

Layouts = dict[int, list[Lines]]  # by their number of ranks


class LayoutSearch:
    """A LayoutSearch runs a setting on as few layouts as it takes to find the best one."""

    def __init__(self, contest: Contest, open_forecast: Callable[[], Trials]) -> None:
        self.contest, self.problem = contest, contest.problem
        self.notes: list[str] = []
        self._open_forecast = open_forecast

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
        if short_of_memory and 1 in found:
            found[1] += [(line,) for line in problem.memory_savers]
        return {count: list(dict.fromkeys(found[count])) for count in sorted(found)}

    def _is_worth_adding(self, point: Point) -> bool:
        target = self.problem.target
        return point.exact and not (target and targets.why_not(target, point, {}, []))

    def find_base(self, setting: Lines) -> Lines | None:
        """Return the smallest layout that can run a setting which is too large for one rank."""
        for count, layouts in self.layouts(setting, short_of_memory=True).items():
            if count > 1 and self._can_measure(count):
                candidates = [Candidate(setting, layout) for layout in layouts]
                complete = self.contest.run(candidates, f"Looking for a layout that fits on {count} ranks")
                ran = [
                    option for one in candidates for option in self.contest.options(one) if option.eligible
                ]
                if ran:
                    return self.contest.candidate_of(min(ran, key=lambda option: option.latency_s)).layout
                if not complete:
                    break
        return None

    def search(self, finalist: Option) -> None:
        """Run the finalist's setting on the GPU counts that could beat the best row so far."""
        contest = self.contest
        setting = contest.candidate_of(finalist).setting
        short_of_memory = bool(contest.base_layout) or any(contest.question.limits.memory_breaches(finalist))
        layouts = self.layouts(setting, short_of_memory)
        counts = [count for count in layouts if self._can_measure(count)]
        goal = contest.question.goal(contest.task([finalist]))
        for count in reversed(counts) if goal == "latency" else counts:
            best = contest.pick().best
            if goal == "cost" and best and self._is_cheapest(best, finalist, count):
                break
            # If nothing fits, the largest count runs all the same, to show how far to relax the limit.
            if self._could_win(finalist, count, best, goal) or (best is None and count == counts[-1]):
                chosen = self._shortlist(setting, count, layouts)
                purpose = f"Trying layouts on {units.counted(count, 'rank')}"
                if not contest.run([Candidate(setting, layout) for layout in chosen], purpose):
                    return
        if contest.pick().best is None and len(counts) < len(layouts):
            self._enter_forecasts(finalist, layouts)

    def _is_cheapest(self, best: Option, finalist: Option, count: int) -> bool:
        """Return whether the finalist cannot undercut the best row on `count` ranks. More ranks cost more."""
        if best.gpu_seconds <= finalist.gpu_seconds and count > finalist.point.n_gpus:
            return True
        candidate = self.contest.candidate_of(best)
        is_slowed = any(line in self.problem.memory_savers for line in candidate.layout)
        same_setting = candidate.setting == self.contest.candidate_of(finalist).setting
        return same_setting and best.point.n_gpus < count and not is_slowed

    def _could_win(self, finalist: Option, count: int, best: Option | None, goal: str) -> bool:
        """Return whether perfect scaling to `count` ranks would meet the latency limit and beat the best."""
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

    def _shortlist(self, setting: Lines, count: int, layouts: Layouts) -> list[Lines]:
        """Return the layouts of one GPU count that a forecast puts first, or all of them if they are few."""
        if count == 1 or len(layouts[count]) <= _FINALISTS + 1:
            return layouts[count]
        forecasts = self._forecast(setting, layouts)
        limits = self.contest.question.limits
        fitting = [
            option
            for option in forecasts
            if option.point.n_gpus == count
            and option.kind in KINDS
            and not any(limits.memory_breaches(option))
        ]
        fitting.sort(key=lambda option: Ranker().order(option.row))
        return [forecasts[option].layout for option in fitting[:_FINALISTS]] or layouts[count]

    def _forecast(self, setting: Lines, layouts: Layouts) -> dict[Option, Candidate]:
        """Forecast a setting on each layout. Return nothing if this machine cannot stand for the ranks'."""
        if self.problem.devices is None or not spec_of(self.problem.first.config).TRACEABLE:
            return {}
        candidates = [
            Candidate(setting, layout) for count in layouts if count > 1 for layout in layouts[count]
        ]
        try:
            trials = self._open_forecast()
            trials.run([candidate.lines for candidate in candidates], "Forecasting layouts")
        except BadInput as error:
            self.notes.append(f"The layouts could not be forecast: {error}.")
            return {}
        return {option: candidate for candidate in candidates for option in trials.options(candidate.lines)}

    def _enter_forecasts(self, finalist: Option, layouts: Layouts) -> None:
        """Enter the forecasts of the layouts that need more GPUs than this machine has."""
        contest = self.contest
        for option, candidate in self._forecast(contest.candidate_of(finalist).setting, layouts).items():
            if not self._can_measure(option.point.n_gpus) and option.point.exact:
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
        lines.append("parallel.fsdp=true")
    return tuple(lines)
