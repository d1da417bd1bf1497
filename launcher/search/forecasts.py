"""This module forecasts the layouts of a search on one device, in a sweep folder within the search's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.search.contest import Candidate
from launcher.search.problem import Problem
from launcher.search.trials import Planner, Trials
from results.ranking.options import Option
from results.store.records import Plan, Point
from workloads.forecast import published
from workloads.forecast.spec import ForecastSchema
from workloads.registry import spec_of
from workloads.spec import BadInput

_USUAL_LINK = "pcie"  # of a device that has no profile


@dataclass(frozen=True)
class _QueuedPlanner(Planner):
    """This planner makes forecasts that keep the scheduler's keys, so that a compute node's GPU runs them."""

    link: str

    def plan(self, *candidates: Sequence[str]) -> Plan:
        plan = super().plan(*candidates)
        return replace(plan, points=[self._as_forecast(point) for point in plan.points])

    def _as_forecast(self, point: Point) -> Point:
        launcher = ForecastSchema.declared_defaults() | point.config["launcher"] | {"link": self.link}
        traits = spec_of(point.config).traits(ForecastSchema)
        return replace(point, config=point.config | {"launcher": launcher}, traits=traits)


class Forecasts:
    """Forecasts make their folder only when the first is asked for."""

    def __init__(self, problem: Problem, open_trials: Callable[[Planner], Trials]) -> None:
        self.notes: list[str] = []
        self._problem, self._open_trials = problem, open_trials
        self._trials: Trials | None = None

    def of(self, candidates: Sequence[Candidate], measured: Option) -> dict[Option, Candidate]:
        """Forecast the candidates for the device on which a row was `measured`. Return nothing on failure."""
        if not spec_of(self._problem.first.config).TRACEABLE:
            return {}
        try:
            trials = self._trials = self._trials or self._open_trials(self._planner(measured))
            trials.run([candidate.lines for candidate in candidates], "Forecasting layouts")
        except BadInput as error:
            self.notes.append(f"The layouts could not be forecast: {error}.")
            return {}
        return {option: candidate for candidate in candidates for option in trials.options(candidate.lines)}

    def _planner(self, measured: Option) -> Planner:
        planner = self._problem.planner
        if self._problem.devices is not None:
            fixed = {key: axis for key, axis in planner.fixed.items() if not key.startswith("launcher")}
            return replace(planner, fixed=fixed).with_fixed(["launcher=forecast"])
        device = str(measured.row.get("device"))
        link = published.name_for(device)
        if link is None:
            self.notes.append(f"The forecast that chose the layouts took PCIe for the link of {device}.")
        return _QueuedPlanner(**vars(planner), link=link or _USUAL_LINK)
