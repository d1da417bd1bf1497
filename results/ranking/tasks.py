"""This module groups rows by task. The rows of a task compute the same thing, so they can be ranked."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from results import units
from results.columns import Cell, Row
from results.keys import assignments, cells_of
from results.store import code, conditions
from results.store.identity import source_of, task_of
from results.store.records import Point, Status
from results.store.traits import Traits
from results.tables.merge import Merge
from results.tables.settings import without_implied


@dataclass(frozen=True)
class TaskGroup:
    """A TaskGroup holds the rows of one task, and the keys that name the task and its rows."""

    workload: str
    name: str  # of its workload and model
    keys: Row  # the swept keys that tell it from the other tasks of its workload and model
    settings: list[str]  # the swept keys, other than the layout's, that tell its rows apart
    rows: list[Row]
    traits: Traits = field(default_factory=Traits)
    # If files or conditions changed between the task's rows, this has their values for this group's rows.
    version: code.Code = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Return the task's name, followed by those of its keys that are the same in all its rows."""
        planned = [row for row in self.rows if row["status"] != Status.SKIPPED]
        differing = varying(planned, list(self.keys))
        keys = assignments({key: value for key, value in self.keys.items() if key not in differing})
        if differing and not keys:
            keys = f"the task of {self.rows[0]['point']}"
        return ", ".join(filter(None, [self.name, keys, self.version_title]))

    @property
    def version_title(self) -> str:
        return ", ".join(f"{name} at {value}" for name, value in self.version.items())


def task_groups(merge: Merge) -> list[TaskGroup]:
    """Return the sweep's rows grouped by task, and within a task by the version of the code that they ran."""
    groups = group_by_task(merge, merge.folder.plan.swept_by_user)
    return [version for group in groups for version in by_basis(group, merge)]


def group_by_task(merge: Merge, swept_by_user: Container[str]) -> list[TaskGroup]:
    """Return the sweep's rows grouped by their task and the resources that they ran on, in plan order."""
    key_of = cache(lambda source: task_of(merge.points[source], merge.points, swept_by_user))
    rows_of: dict[str, list[Row]] = defaultdict(list)
    sources: dict[str, Point] = {}  # the point whose config defines each task
    for point in merge.points.values():
        source = source_of(point, merge.points)
        rows_of[key_of(source.id)].append(merge.rows[point.id])
        sources.setdefault(key_of(source.id), source)

    families: dict[tuple[Cell, Cell], list[str]] = defaultdict(list)
    for task, source in sources.items():
        families[source.labels["workload"], source.labels.get("model")].append(task)
    groups = {}
    for (workload, model), tasks in families.items():
        name = f"{workload}, {model}" if model else str(workload)
        rows = [row for task in tasks for row in rows_of[task]]
        keys, settings = _naming_keys(merge, [sources[task] for task in tasks], rows)
        traits = sources[tasks[0]].traits
        for task in tasks:
            values = cells_of(sources[task].labels, keys)
            groups[task] = TaskGroup(str(workload), name, values, settings, rows_of[task], traits)
    return [groups[task] for task in rows_of]


def _naming_keys(merge: Merge, sources: list[Point], rows: list[Row]) -> tuple[list[str], list[str]]:
    """Return the swept keys that tell the tasks of one model apart, and those that tell their rows apart."""
    swept = merge.folder.plan.swept
    declaration = sources[0].key
    lossy = {key for row in rows for key in merge.points[str(row["point"])].lossy}
    # A skipped point has no reference, so its value of a lossy key would make it look like another task.
    referenced = [source.labels for source in sources if source.reference]
    only_lossy = lossy.difference(varying(referenced, list(lossy)))

    between_tasks = varying([source.labels for source in sources], swept)
    keys = [key for key in between_tasks if not declaration(key).competes and key not in only_lossy]
    settings = [key for key in varying(rows, swept) if declaration(key).competes or key in lossy]
    return keys, without_implied(rows, settings)


@dataclass
class Basis:
    """A Basis is the code that some rows ran and the conditions of their timing. Rivals must agree in it."""

    code: dict[str, str] = field(default_factory=dict)
    timing: conditions.Conditions = field(default_factory=dict)

    @classmethod
    def of(cls, merge: Merge, point: str) -> "Basis":
        state = merge.states[point]
        if merge.rows[point].get("mixed_code") is True:  # it cannot win, so it may join any group
            return cls()
        return cls(dict(state.code), conditions.of(merge.points[point], state))

    def differing(self, other: "Basis") -> list[str]:
        """Return the names of the files and the conditions in which the two differ."""
        return [*code.differing(self.code, other.code), *conditions.differing(self.timing, other.timing)]

    def absorb(self, other: "Basis") -> None:
        """Add the files and the conditions of a basis that agrees with this one."""
        self.code |= other.code
        self.timing |= other.timing

    def version(self, others: Iterable["Basis"]) -> dict[str, str]:
        """Return the digests and the values that tell this basis from the others, by name."""
        values = self.code | {name: value for (name, _), value in self.timing.items()}
        return {name: values[name] for other in others for name in self.differing(other)}


def by_basis(group: TaskGroup, merge: Merge) -> list[TaskGroup]:
    """Split a task whose code, inputs or conditions changed between its rows, to judge each part apart."""
    parts: list[tuple[Basis, list[Row]]] = []
    for row in group.rows:
        basis = Basis.of(merge, str(row["point"]))
        for known, rows in parts:
            if not known.differing(basis):
                known.absorb(basis)
                rows.append(row)
                break
        else:
            parts.append((basis, [row]))
    bases = [basis for basis, _ in parts]
    return [replace(group, rows=rows, version=basis.version(bases)) for basis, rows in parts]


def version_warnings(tasks: Sequence[TaskGroup], limit: int) -> list[str]:
    """Return a sentence if any task was split because its code, its inputs or its conditions changed."""
    changed = sorted({name for group in tasks for name in group.version})
    if not changed:
        return []
    names = units.listed(changed, limit)
    return [f"{names} changed during the sweep, so each version's rows are judged apart."]


def by_name(tasks: Sequence[TaskGroup]) -> dict[str, list[TaskGroup]]:
    """Return the tasks grouped by their workload and model."""
    groups = defaultdict(list)
    for task in tasks:
        groups[task.name].append(task)
    return groups


def varying(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Return those of the keys in which the rows differ."""
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def row_name(row: Row, settings: Sequence[str]) -> str:
    """Return a row's point, followed by its values of these keys as one would type them.

    A method that is turned off, as by `cache=none`, is left out.
    """
    values = {key.removesuffix(".name"): row.get(key) for key in settings if row.get(key) != "none"}
    return f"{row['point']} {assignments(values)}".strip()
