"""Groups rows by their work: those that compute the same thing, and so can be ranked against each other."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from results import units
from results.columns import Row
from results.keys import assignments, cells_of
from results.store import code, conditions
from results.store.identity import source_of, task_of
from results.store.records import Cell, Point, Status
from results.store.traits import Traits
from results.tables.merge import Merge


@dataclass(frozen=True)
class TaskGroup:
    """The rows of one work."""

    workload: str
    name: str  # of its workload and model
    keys: Row  # the swept keys that tell it from the other works of its workload and model
    settings: list[str]  # the swept keys, layout aside, that tell its rows apart
    rows: list[Row]
    traits: Traits = field(default_factory=Traits)
    version: code.Code = field(
        default_factory=dict
    )  # of the files and conditions that changed within its work

    @property
    def title(self) -> str:
        """Its name, and those of its keys that are the same in all its rows."""
        differ = varying([row for row in self.rows if row["status"] != Status.SKIPPED], list(self.keys))
        same = assignments({key: value for key, value in self.keys.items() if key not in differ})
        keys = same or (f"the work of {self.rows[0]['point']}" if differ else "")
        return ", ".join(filter(None, [self.name, keys, self.version_title]))

    @property
    def version_title(self) -> str:
        return ", ".join(f"{name} at {value}" for name, value in self.version.items())


def task_groups(merge: Merge) -> list[TaskGroup]:
    """The sweep's rows grouped by their work and by the version of it that they ran, in the plan's order."""
    groups = group_by_task(merge, merge.folder.plan.swept_by_user)
    return [version for group in groups for version in by_basis(group, merge)]


def group_by_task(merge: Merge, swept_by_user: Container[str]) -> list[TaskGroup]:
    """Return the sweep's rows grouped by their task and the resources that they ran on."""
    groups: dict[str, list[Row]] = defaultdict(list)
    sources: dict[str, Point] = {}
    of_source = cache(lambda source: task_of(merge.points[source], merge.points, swept_by_user))
    for point in merge.points.values():
        work = of_source(source_of(point, merge.points).id)
        groups[work].append(merge.rows[point.id])
        sources.setdefault(work, source_of(point, merge.points))
    labels = {work: source.labels for work, source in sources.items()}

    families: dict[tuple[Cell, Cell], list[str]] = defaultdict(list)
    for work, own in labels.items():
        families[own["workload"], own.get("model")].append(work)
    found = {}
    for (workload, model), works in families.items():
        first = sources[works[0]]
        rows = [row for work in works for row in groups[work]]
        lossy = {key for row in rows for key in merge.points[str(row["point"])].lossy}
        # A skipped point has no reference, so its value of a lossy key makes it look like another work.
        phantoms = lossy.difference(varying([labels[w] for w in works if sources[w].reference], list(lossy)))
        swept = varying([labels[work] for work in works], merge.folder.plan.swept)
        keys = [key for key in swept if not (first.key(key).competes or key in phantoms)]
        swept = varying(rows, merge.folder.plan.swept)
        settings = [key for key in swept if first.key(key).competes or key in lossy]
        name = f"{workload}, {model}" if model else str(workload)
        for work in works:
            found[work] = TaskGroup(
                str(workload), name, cells_of(labels[work], keys), settings, groups[work], first.traits
            )
    return [found[work] for work in groups]


@dataclass
class Basis:
    """What some rows ran, and under which conditions. Rows compete only if theirs agree."""

    code: dict[str, str] = field(default_factory=dict)
    timing: conditions.Conditions = field(default_factory=dict)

    @classmethod
    def of(cls, merge: Merge, point: str) -> "Basis":
        state = merge.states[point]
        if merge.rows[point].get("mixed_code") is True:  # it cannot win
            return cls()
        return cls(dict(state.code), conditions.of(merge.points[point], state))

    def differing(self, other: "Basis") -> list[str]:
        """Return the names of the files and the conditions in which the two differ."""
        return [*code.differing(self.code, other.code), *conditions.differing(self.timing, other.timing)]

    def absorb(self, other: "Basis") -> None:
        self.code |= other.code
        self.timing |= other.timing

    def version(self, others: Iterable["Basis"]) -> dict[str, str]:
        """Return the digests and the values that tell this basis from the others, by name."""
        values = self.code | {name: value for (name, _), value in self.timing.items()}
        return {name: values[name] for other in others for name in self.differing(other)}


def by_basis(group: TaskGroup, merge: Merge) -> list[TaskGroup]:
    """Split a work whose code, inputs or conditions changed between its rows, to judge each part apart."""
    parts: list[tuple[Basis, list[Row]]] = []
    for row in group.rows:
        basis = Basis.of(merge, str(row["point"]))
        if not (part := next((part for part in parts if not part[0].differing(basis)), None)):
            parts.append(part := (Basis(), []))
        part[0].absorb(basis)
        part[1].append(row)
    return [
        replace(group, rows=rows, version=basis.version(other for other, _ in parts)) for basis, rows in parts
    ]


def version_warnings(work: Sequence[TaskGroup], limit: int) -> list[str]:
    """A line, if any work was split by its code, its inputs or its conditions."""
    if not (edited := sorted({name for group in work for name in group.version})):
        return []
    return [
        f"{units.listed(edited, limit)} changed during the sweep, so each version's rows are judged apart"
    ]


def by_name(work: Sequence[TaskGroup]) -> dict[str, list[TaskGroup]]:
    found = defaultdict(list)
    for group in work:
        found[group.name].append(group)
    return found


def varying(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def row_name(row: Row, settings: Sequence[str]) -> str:
    return f"{row['point']} {assignments(cells_of(row, settings))}".strip()
