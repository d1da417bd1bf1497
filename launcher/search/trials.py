"""This module runs a search's candidates as the points of an ordinary sweep, and never runs one twice."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

from launcher.backends.base import Refused, backend_of
from launcher.backends.standby import Standby
from launcher.config import secrets
from launcher.config.compose import Composer
from launcher.config.grids import NOT_INHERITED, REFERENCE_PREFIX, Request
from launcher.config.overrides import Grid, parse_axis
from launcher.growing.append import grow
from launcher.monitor import locking
from launcher.monitor.progress import Listener
from launcher.planning.plan import make_plan
from launcher.planning.stored import checked_plan
from launcher.run import claim, prepare, run
from launcher.search.budget import Budget
from results import units
from results.ranking.options import Option
from results.store.folder import SweepFolder
from results.store.identity import point_key
from results.store.records import Ending, Plan, Point, Status
from results.store.state import NO_RESULT, read_state
from results.tables.merge import Merge

Lines = tuple[str, ...]  # overrides, which take the place of the command's for the same keys


@dataclass(frozen=True)
class Planner:
    """A Planner turns overrides into points, on top of the keys that the search keeps fixed."""

    composer: Composer
    request: Request
    fixed: Grid
    command: Sequence[str]

    def with_fixed(self, lines: Iterable[str]) -> "Planner":
        axes = [parse_axis(line, self.composer.options) for line in lines]
        return replace(self, fixed=self.fixed | {axis.key: axis for axis in axes})

    def request_for(self, *candidates: Sequence[str]) -> Request:
        return replace(self.request, grids=[self.with_fixed(lines).fixed for lines in candidates])

    def other_keys(self, lines: Iterable[str]) -> list[str]:
        """Return the overrides that a sweep needs beside these in order to make the same points."""
        left_out = {parse_axis(line, self.composer.options).key for line in lines} | set(NOT_INHERITED)
        fixed = [axis.first() for key, axis in self.fixed.items() if key not in left_out]
        return fixed + [
            f"+{REFERENCE_PREFIX}{axis.first().lstrip('+')}" for axis in self.request.reference.values()
        ]

    def plan(self, *candidates: Sequence[str]) -> Plan:
        return make_plan(self.composer, self.request_for(*candidates), self.command)

    def points(self, lines: Sequence[str]) -> list[Point]:
        """Return the points that these overrides ask for, without their added baselines and references."""
        return [point for point in self.plan(lines).points if not point.added]


class Trials:
    """Trials grow one sweep folder, round by round, as `append=true` would."""

    def __init__(
        self,
        planner: Planner,
        folder: SweepFolder,
        budget: Budget,
        listener: Listener,
        stack: ExitStack,
        standby: Standby,
    ) -> None:
        """The folder may be new. Once it exists, it stays locked until `stack` is closed."""
        self.planner, self.folder, self.budget, self.listener = planner, folder, budget, listener
        self._stack, self._standby = stack, standby
        self._ids: dict[Lines, list[str]] = {}
        self._queued: set[str] = set()  # the points that an interrupted command left with the scheduler
        self._merge: Merge | None = None
        self.rounds = 0  # those that ran a point
        self._earlier: set[tuple[str, str | None]] = set()  # the keys of the points that had a result before
        if folder.plan_file.exists():
            self._open()
            self._earlier = {_key(point) for point in folder.plan.points if self._has_result(point)}

    def ran_earlier(self, lines: Lines) -> bool:
        """Return whether an earlier command left the results of a candidate in the folder."""
        return bool(self._earlier) and self._earlier.issuperset(map(_key, self.planner.points(lines)))

    def options(self, lines: Lines) -> list[Option]:
        """Return the rows of a candidate that have a result."""
        if lines not in self._ids:
            return []
        merge = self._merge = self._merge or Merge(self.folder)
        finished = [point for point in self._ids[lines] if merge.rows[point]["status"] not in NO_RESULT]
        return [Option(merge, merge.points[point], merge.rows[point], point) for point in finished]

    def run(self, candidates: Sequence[Lines], purpose: str, budget_share: float = 1) -> bool:
        """Run the points of these candidates that have no result. Return False if the budget forbade it."""
        stored = checked_plan(self.folder) if self.folder.locked else None
        plan, ids, needed = self._grown(stored, candidates)
        points = [point for point in plan.points if point.id in needed and not self._has_result(point)]
        if points and not self.budget.allows_round(budget_share):
            held = {point.id for point in stored.points} if stored else set()
            self._ids |= {lines: found for lines, found in ids.items() if held.issuperset(found)}
            return False
        self._ids |= ids
        if not points and stored and len(plan.points) == len(stored.points):
            return True

        self._merge = None
        self.rounds += 1
        self.listener.say(f"{purpose}: {units.counted(len(points), 'point')} to run", "bold")
        points = [point for point in points if point.id not in self._queued]
        self._queued = set()  # `run` waits for them
        if stored is None:
            backend_of(plan.points).check(self.folder, False)
            prepare(points, plan.isolate)  # so that bad input leaves no folder behind
            self.folder = SweepFolder.create(self.folder.path, plan)
            self._open()
        try:
            with self.folder.growing(plan, undo_on=Refused) if stored else nullcontext():
                return self._run_within_budget(points)
        except Refused:
            if stored is None:
                self.folder.discard()
            raise

    def _open(self) -> None:
        self._queued = self._stack.enter_context(claim(self.folder))
        self._stack.callback(self._standby.close)  # the ranks end before the folder is unlocked
        self.budget.track(self.folder)

    def _has_result(self, point: Point) -> bool:
        return read_state(self.folder, point).status not in NO_RESULT

    def _grown(
        self, stored: Plan | None, candidates: Sequence[Lines]
    ) -> tuple[Plan, dict[Lines, list[str]], set[str]]:
        """Return the plan with the candidates added, each one's points, and all the points that they need."""
        asked = self.planner.plan(*candidates)
        keys = {point.id: _key(point) for point in asked.points}
        plan = secrets.take_from_plan(asked)
        renamed = {point.id: point.id for point in asked.points}
        if stored:
            grown = grow(stored, plan, self.planner.request_for(*candidates))
            is_recorded = plan.command in stored.commands  # one command stands for all its rounds
            plan = replace(grown.plan, later_commands=stored.later_commands) if is_recorded else grown.plan
            renamed = grown.ids
        id_by_key = {keys[asked_id]: stored_id for asked_id, stored_id in renamed.items()}
        ids = {
            lines: [id_by_key[_key(point)] for point in self.planner.points(lines)] for lines in candidates
        }
        return plan, ids, set(renamed.values())

    def _run_within_budget(self, points: list[Point]) -> bool:
        with self.budget.enforced(self.folder) as stopped:
            try:
                run(self.folder, points, self.listener, standby=self._standby)
                return True
            except locking.Cancelled:
                if not stopped.is_set():
                    raise
        backend_of(self.folder.plan.points).cancel(self.folder, settle=True)
        for point in self.folder.plan.points:
            if read_state(self.folder, point).status == Status.RUNNING:
                self.folder.write_ending(point.id, Ending(Status.CANCELLED, "the budget of tune ran out"))
        Merge(self.folder).write()
        return False


def _key(point: Point) -> tuple[str, str | None]:
    return point_key(point.config), point.skipped
