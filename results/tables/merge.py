"""This module merges a sweep's plan and its ranks' records into rows, and writes the CSV files."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from results.columns import Row, Scope, of_scope
from results.store import code, retries
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.memo import Memo
from results.store.origin import Origins
from results.store.records import Point, Status
from results.store.references import controls, picture_sources
from results.store.state import State, read_state
from results.tables import check, reference
from results.tables.row_warnings import warning_labels
from results.tables.rows import NEEDS_MORE_RANKS, build_row, is_too_large_to_decode, stored_cells
from results.tables.settings import task_cells
from results.tables.summary import summary_rows

# pandas takes half a second to import, so a sweep imports it only once its ranks are starting.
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
    """A Merge holds the rows of one sweep folder. It reads every point once, and `refresh` reads one again.

    A point that is being retried shows its earlier result, unless `latest` is true.
    """

    def __init__(self, folder: SweepFolder, latest: bool = False) -> None:
        self.folder = folder
        self.points = {point.id: point for point in folder.plan.points}
        retried = set() if latest else retries.waiting(folder)
        self.files = retries.Earlier(folder, retried) if retried else folder  # where the rows' files are
        self.retries = {p.id: read_state(folder, p) for p in folder.plan.points if p.id in retried}
        self.states: dict[str, State] = {p.id: read_state(self.files, p) for p in folder.plan.points}
        self.rows: dict[str, Row] = {}

        self._memo = Memo(folder.memo_file)
        self._checker = check.Checker(self.files, self.states, self._memo)
        self._origins = Origins(self.files)
        first_records = (state.records[0] for state in self.states.values() if state.records)
        self._has_corrections = any(record.columns.get("forecast_learned") for record in first_records)
        self._controls = controls(folder.plan.points)
        self._by_baseline: dict[str | None, list[Point]] = defaultdict(list)
        self._by_reference: dict[str | None, list[Point]] = defaultdict(list)  # and by control
        for point in self.points.values():
            if point.baseline != point.id:
                self._by_baseline[point.baseline].append(point)
            for other in {point.reference, self._controls.get(point.id)} - {point.id, None}:
                self._by_reference[other].append(point)
        self._substitutes = {baseline: self._find_substitutes(baseline) for baseline in self._by_baseline}
        self._build_all(self.points.values())

    def refresh(self, point_id: str) -> bool:
        """Read one point again, rebuild the rows that depend on it, and return whether it has changed."""
        point = self.points[point_id]
        state = read_state(self.files, point)
        if state == self.states[point_id]:
            return False
        baseline_changed = point.baseline == point_id and state.status != self.states[point_id].status
        self.states[point_id] = state
        substitutes = self._find_substitutes(point.baseline)
        substitutes_changed = substitutes != self._substitutes.get(point.baseline, [])
        self._substitutes[point.baseline] = substitutes

        outdated = {point_id: point}
        if not point.loses_quality and self._needs_stand_in(point):
            # It may stand in for the reference.
            outdated |= {other.id: other for other in self._by_reference[point.reference]}
        if baseline_changed or substitutes_changed:
            for dependant in self._by_baseline[point.baseline] + self._by_reference[point.baseline]:
                outdated[dependant.id] = dependant
                # A dependant may be a reference or a control, and may just have turned out wrong.
                outdated |= {other.id: other for other in self._by_reference[dependant.id]}
        self._build_all(outdated.values())
        return True

    def reference_of(self, point: Point) -> Point | None:
        """Return a point's reference. If that was too large for one rank, return its substitute."""
        return self._or_substitute(point.reference)

    def pictures_for(self, point: Point) -> Point | None:
        """Return the point whose pictures this one's are compared with.

        That is its reference. If the reference's VAE ran out of memory, a lossy row takes an exact row's.
        """
        reference = self.reference_of(point)
        is_lossy = reference is not point and point.loses_quality
        if not (point.reference and is_lossy and self._vae_ran_out(reference)):
            return reference
        sources = picture_sources(self._by_reference[point.reference], point.reference)
        return next((source for source in sources if self._can_stand_in(source, point)), reference)

    def environment(self) -> dict[str, str]:
        """Return the devices, hosts, versions and conditions of the sweep. Values that differ are listed."""
        facts = set()
        for state in self.states.values():
            for record in state.records:
                where = ("device name", record.device), ("host", record.host)
                facts.add((*where, *record.environment.items(), *record.conditions.items()))
        values: dict[str, set[str]] = defaultdict(set)
        for name, value in chain.from_iterable(sorted(facts)):
            if value:
                values[name].add(value)
        return {name: ", ".join(sorted(found)) for name, found in values.items()}

    def damaged(self) -> list[str]:
        """Return the points that count as failed only because one of their files is missing or damaged."""
        failed = [point for point in self.points if self.rows[point]["status"] == Status.FAILED]
        return [point for point in failed if not self._ended_as_failed(point)]

    def results(self) -> "pd.DataFrame":
        """Return the table of results.csv."""
        from results.tables.frames import frame

        rows = [stored_cells(self.rows[point]) for point in self.points]
        labels = chain.from_iterable(point.labels for point in self.points.values())
        scopes = (Scope.ALL, Scope.FORECAST) if self.folder.plan.forecast else (Scope.ALL,)
        declared = [column.name for column in of_scope(*scopes)]
        names = dict.fromkeys(chain(["point"], labels, declared, *rows))
        tasks = task_cells(self.folder.plan.points)
        return frame([task | row for task, row in zip(tasks, rows, strict=True)], names)

    def ranks(self) -> "pd.DataFrame":
        """Return the table of ranks.csv, which has a row for each point, rank and repeat."""
        import pandas as pd

        records = [(point, record) for point, state in self.states.items() for record in state.records]
        per_rank = attrgetter("rank", *_PER_RANK)
        table = pd.DataFrame(
            [(point, *per_rank(record)) for point, record in records], columns=["point", "rank", *_PER_RANK]
        )
        table = table.astype({name: "Int64" for name in _PER_RANK if name.endswith("_bytes")})
        timings = [record.latencies_s for _, record in records]
        counts = np.fromiter(map(len, timings), int)
        table = table.take(np.arange(len(records)).repeat(counts)).reset_index(drop=True)
        table.insert(2, "repeat", np.fromiter(chain.from_iterable(map(range, counts)), int))
        table.insert(3, "latency_s", np.fromiter(chain.from_iterable(timings), float))
        return table

    def workload_tables(self) -> dict[str, "pd.DataFrame"]:
        """Return the extra tables that workloads recorded, such as the probe's checks, by name."""
        from results.tables.frames import frame

        tables: dict[str, list[Row]] = defaultdict(list)
        for point, state in self.states.items():
            for record in state.records:
                for name, rows in record.tables.items():
                    tables[name] += [{"point": point, "rank": record.rank, **row} for row in rows]
        return {name: frame(rows, []) for name, rows in tables.items() if name.isidentifier()}

    def write(self) -> None:
        """Write all of the folder's CSV files."""
        from results.tables.frames import frame, write_csv

        for name, table in self.workload_tables().items():
            write_csv(table, self.folder.path / f"{name}.csv")
        write_csv(self.ranks(), self.folder.ranks_csv)
        summary = summary_rows(self.folder.plan, self.rows, self.states)
        write_csv(frame(summary, []), self.folder.summary_csv)
        write_csv(self.results(), self.folder.results_csv)
        self._memo.save()

    def _ended_as_failed(self, point: str) -> bool:
        try:
            return self.states[point].status == Status.FAILED and self.files.ending(point) is not None
        except FolderError:
            return False

    def _find_substitutes(self, baseline: str | None) -> list[str]:
        """If a baseline was too large for one rank, return the two smallest exact layouts of it that ran."""
        if baseline is None or self.states[baseline].status not in NEEDS_MORE_RANKS:
            return []
        ran = [point for point in self._by_baseline[baseline] if point.exact and self._has_output(point)]
        ran.sort(key=lambda point: point.n_gpus)
        return [point.id for point in ran[:2]]

    def _has_output(self, point: Point) -> bool:
        """Return whether a point has finished with an output that others can be checked against."""
        state = self.states[point.id]
        return state.status == Status.OK and not check.output_fault(point, state.records)

    def _vae_ran_out(self, point: Point | None) -> bool:
        records = self.states[point.id].records if point else []
        return any(is_too_large_to_decode(record.columns) for record in records[:1])

    def _can_stand_in(self, source: Point, point: Point) -> bool:
        """Return whether `source` has right pictures, from the same code as the point's."""
        if source.loses_quality:
            return False
        row = self.rows[source.id]
        return row["status"] == Status.OK and bool(row.get("image")) and self._can_compare(source, row, point)

    def _needs_stand_in(self, point: Point) -> bool:
        """Return whether a point's reference, or its VAE, was too large for one rank."""
        too_large = point.reference and self.states[point.reference].status in NEEDS_MORE_RANKS
        return bool(too_large) or self._vae_ran_out(self.reference_of(point))

    def _or_substitute(self, one_rank: str | None) -> Point | None:
        substitutes = self._substitutes.get(one_rank)
        if substitutes:
            return self.points[substitutes[0]]
        if one_rank and self.states[one_rank].status in NEEDS_MORE_RANKS:
            for point in self._by_reference[one_rank]:  # an exact method, such as offload, may make it fit
                if point.baseline == point.id and not point.lossy and self._has_output(point):
                    return point
        return self.points.get(one_rank or "")

    def _build_all(self, points: Iterable[Point]) -> None:
        """Build the rows of these points. References and baselines go first, as other rows read theirs."""

        def order(point: Point) -> tuple[bool, ...]:
            return (
                point.reference != point.id,
                self.reference_of(point) is not point,
                point.loses_quality,
                point.baseline != point.id,
            )

        for point in sorted(points, key=order):
            self.rows[point.id] = self._build(point)

    def _build(self, point: Point) -> Row:
        baseline = self.rows[point.baseline] if point.baseline and point.baseline != point.id else None
        candidates = self._substitutes.get(point.baseline, [])
        substitutes = [other for other in candidates if not self._edited(point, other)]
        edited = self._edited(point, point.baseline or point.id)
        row = build_row(self._checker, point, baseline, substitutes, edited)

        control = self._or_substitute(self._controls.get(point.id))
        is_ok = row["status"] == Status.OK
        if control and is_ok and self._has_output(control) and self._can_compare(point, row, control):
            row |= reference.check_against_control(self._checker, point, control.id)
        if row["status"] == Status.WRONG:  # "exact" would be misread as a statement about its output
            row["exact"] = None
        if self._has_corrections and row.get("forecast_link") and "forecast_given" not in row:
            row["forecast_corrected"] = False

        row |= reference.standalone_cells(point, row)
        other = self.reference_of(point)
        if other and self._can_compare(point, row, other):
            other_row = row if other is point else self.rows[other.id]
            if other_row["status"] == Status.OK:
                row |= reference.compared_cells(self._checker, point, row, other, other_row)
                row |= self._checker.pictures(point.id, (self.pictures_for(point) or other).id)
        row["warnings"] = warning_labels(row)
        return row | self._origins.of(point, self.states[point.id])

    def _can_compare(self, point: Point, row: Row, other: Point) -> bool:
        """Return whether a point was measured, and ran the same code as the other point."""
        measured = "latency_s" in row and not point.forecast
        return measured and not row.get("mixed_code") and not self._edited(point, other.id)

    def _edited(self, point: Point, other: str) -> list[str]:
        """Return the source files of which two points ran different versions."""
        return code.differing(self.states[point.id].code, self.states[other].code)
