"""From the plan and the ranks' records to `results.csv` and `ranks.csv`."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from results.columns import Row, Scope, of_scope
from results.store import code, retries
from results.store.folder import SweepFolder
from results.store.memo import Memo
from results.store.records import Point, Status
from results.store.references import controls
from results.store.state import State, read_state
from results.tables import check, reference
from results.tables.rows import NEEDS_MORE_RANKS, build_row, stored_cells
from results.tables.task_columns import task_cells

# pandas takes half a second to import, which a sweep spends better once its ranks are starting.
if TYPE_CHECKING:
    import pandas as pd

_PER_RANK = (
    "host",
    "device",
    "peak_memory_bytes",
    "sent_bytes",
    "weight_bytes",
    "device_memory_bytes",
    "bus_id",
)


class Merge:
    """A folder's tables. It reads everything once; after that, `refresh` re-reads one point.

    A point that is being retried shows its earlier result, unless `latest`.
    """

    def __init__(self, folder: SweepFolder, latest: bool = False) -> None:
        self.folder = folder
        waiting = set() if latest else retries.waiting(folder)
        self.files = retries.Earlier(folder, waiting) if waiting else folder  # where the rows' files are
        self.retries = {p.id: read_state(folder, p) for p in folder.plan.points if p.id in waiting}
        self.points = {point.id: point for point in folder.plan.points}
        self.states: dict[str, State] = {p.id: read_state(self.files, p) for p in self.points.values()}
        self.rows: dict[str, Row] = {}
        self._memo = Memo(folder.memo_file)
        self._checker = check.Checker(self.files, self.states, self._memo)
        firsts = (state.records[0] for state in self.states.values() if state.records)
        self._learned = any(record.columns.get("forecast_learned") for record in firsts)
        self._controls = controls(folder.plan.points)
        self._dependants: dict[str | None, list[Point]] = defaultdict(list)
        self._measured_by: dict[str | None, list[Point]] = defaultdict(list)
        for point in self.points.values():
            if point.baseline != point.id:
                self._dependants[point.baseline].append(point)
            for other in {point.reference, self._controls.get(point.id)} - {point.id, None}:
                self._measured_by[other].append(point)
        self._substitute_ids = {baseline: self._substitutes(baseline) for baseline in self._dependants}
        self._build_all(self.points.values())

    def refresh(self, point_id: str) -> bool:
        """Read one point again, and return whether anything about it has changed."""
        point = self.points[point_id]
        state = read_state(self.files, point)
        if state == self.states[point_id]:
            return False
        moved = state.status != self.states[point_id].status
        self.states[point_id] = state
        substitutes = self._substitutes(point.baseline)
        moved = (moved and point.baseline == point_id) or substitutes != self._substitute_ids.get(
            point.baseline, []
        )
        self._substitute_ids[point.baseline] = substitutes
        stale = self._dependants[point.baseline] + self._measured_by.get(point.baseline, []) if moved else []
        # A reference may itself have turned out wrong.
        stale += [one for other in stale for one in self._measured_by.get(other.id, [])]
        self._build_all({one.id: one for one in (point, *stale)}.values())
        return True

    def _substitutes(self, baseline: str | None) -> list[str]:
        """The two smallest exact layouts that ran, if one rank was too little for their work."""
        if baseline is None or self.states[baseline].status not in NEEDS_MORE_RANKS:
            return []
        ran = [
            point
            for point in self._dependants[baseline]
            if point.exact
            and self.states[point.id].status == Status.OK
            and not check.output_fault(point, self.states[point.id].records)
        ]
        return [point.id for point in sorted(ran, key=lambda point: point.n_gpus)[:2]]

    def reference_of(self, point: Point) -> Point | None:
        """Its reference, or the layout that substitutes for one that was too large for one rank."""
        return self._or_substitute(point.reference)

    def _or_substitute(self, alone: str | None) -> Point | None:
        substitutes = self._substitute_ids.get(alone, [])
        return self.points.get(substitutes[0] if substitutes else alone or "")

    def _build_all(self, points: Iterable[Point]) -> None:
        """Each row after those that it reads."""

        def turn(point: Point) -> tuple[bool, ...]:
            return (
                point.reference != point.id,
                self.reference_of(point) is not point,
                point.baseline != point.id,
            )

        for point in sorted(points, key=turn):
            self._build(point)

    def _build(self, point: Point) -> None:
        baseline = self.rows[point.baseline] if point.baseline and point.baseline != point.id else None
        substitutes = [
            one for one in self._substitute_ids.get(point.baseline, []) if not self._edited(point, one)
        ]
        edited = self._edited(point, point.baseline or point.id)
        row = build_row(self._checker, point, baseline, substitutes, edited)
        if row["status"] == Status.OK and (control := self._control_of(point, row)):
            row |= reference.strayed(self._checker, point, control)
        if self._learned and row.get("forecast_link") and "forecast_given" not in row:
            row["forecast_corrected"] = False
        cells = reference.own_cells(point, row)
        if (other := self.reference_of(point)) and not point.forecast and "latency_s" in row:
            theirs = row if other is point else self.rows[other.id]
            if theirs["status"] == Status.OK and not (row.get("mixed_code") or self._edited(point, other.id)):
                cells |= reference.against(self._checker, point, row, other, theirs)
        self.rows[point.id] = row | cells

    def _control_of(self, point: Point, row: Row) -> str | None:
        """The point that its output must match besides its baseline, if that has an output to go by."""
        control = self._or_substitute(self._controls.get(point.id))
        if not control or point.forecast or row.get("mixed_code") or self._edited(point, control.id):
            return None
        state = self.states[control.id]
        return (
            control.id
            if state.status == Status.OK and not check.output_fault(control, state.records)
            else None
        )

    def _edited(self, point: Point, other: str) -> list[str]:
        return code.differing(self.states[point.id].code, self.states[other].code)

    def results(self) -> "pd.DataFrame":
        from results.tables.frames import frame, joined

        rows = [stored_cells(self.rows[point]) for point in self.points]
        labels = [name for point in self.points.values() for name in point.labels]
        scopes = (Scope.ALL, Scope.FORECAST) if self.folder.plan.forecast else (Scope.ALL,)
        table = frame(rows, ["point", *labels, *(column.name for column in of_scope(*scopes))])
        return joined(table, *task_cells(self.folder.plan.points))

    def ranks(self) -> "pd.DataFrame":
        import pandas as pd

        records = [(point, record) for point, state in self.states.items() for record in state.records]
        per_rank = attrgetter("rank", *_PER_RANK)
        table = pd.DataFrame(
            [(point, *per_rank(one)) for point, one in records], columns=["point", "rank", *_PER_RANK]
        )
        table = table.astype({name: "Int64" for name in _PER_RANK if name.endswith("_bytes")})
        timings = [record.latencies_s for _, record in records]
        counts = np.fromiter(map(len, timings), int)
        table = table.take(np.arange(len(records)).repeat(counts)).reset_index(drop=True)
        table.insert(2, "repeat", np.fromiter(chain.from_iterable(map(range, counts)), int))
        table.insert(3, "latency_s", np.fromiter(chain.from_iterable(timings), float))
        return table

    def workload_tables(self) -> dict[str, "pd.DataFrame"]:
        from results.tables.frames import frame

        tables: dict[str, list[Row]] = defaultdict(list)
        for point, state in self.states.items():
            for record in state.records:
                for name, rows in record.tables.items():
                    tables[name] += [{"point": point, "rank": record.rank, **row} for row in rows]
        return {name: frame(rows, []) for name, rows in tables.items() if name.isidentifier()}

    def write(self) -> None:
        from results.tables.frames import write_csv

        for name, table in self.workload_tables().items():
            write_csv(table, self.folder.path / f"{name}.csv")
        write_csv(self.ranks(), self.folder.ranks_csv)
        write_csv(self.results(), self.folder.results_csv)
        self._memo.save()
