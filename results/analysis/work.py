"""Groups rows by their work: those that compute the same thing, and so can be ranked against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from results import units
from results.keys import as_text
from results.store.records import Cell, Point
from results.store.traits import Traits
from results.tables.merge import Merge
from results.tables.rows import Row


@dataclass(frozen=True)
class WorkGroup:
    """The rows of one work."""

    workload: str
    name: str  # of its workload and model
    keys: Row  # the swept keys that tell it from the other pieces of its workload and model
    settings: list[str]  # the swept keys, layout aside, that tell its rows apart
    rows: list[Row]
    traits: Traits = field(default_factory=Traits)

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, assignments(self.keys)]))


def work_groups(merge: Merge) -> list[WorkGroup]:
    """In the plan's order."""
    groups: dict[str, list[Row]] = defaultdict(list)
    sources: dict[str, Point] = {}
    for point in merge.points.values():
        work = work_of(point, merge.points)
        groups[work].append(merge.rows[point.id])
        sources.setdefault(work, _source(point, merge.points))
    labels = {work: source.labels for work, source in sources.items()}

    families: dict[tuple[Cell, Cell], list[str]] = defaultdict(list)
    for work, own in labels.items():
        families[own["workload"], own.get("model")].append(work)
    found = {}
    for (workload, model), works in families.items():
        first = sources[works[0]]
        swept = varying([labels[work] for work in works], merge.folder.plan.swept)
        keys = [key for key in swept if not first.key(key).competes]
        swept = varying([row for work in works for row in groups[work]], merge.folder.plan.swept)
        settings = [key for key in swept if first.key(key).competes]
        name = f"{workload}, {model}" if model else str(workload)
        for work in works:
            found[work] = WorkGroup(
                str(workload), name, pick(labels[work], keys), settings, groups[work], first.traits
            )
    return [found[work] for work in groups]


def work_of(point: Point, points: Mapping[str, Point]) -> str:
    """Equal for the points of one piece of work. `points` is the whole plan, by id."""
    source = _source(point, points)
    return repr(sorted(item for item in as_text(source.config).items() if not source.key(item[0]).competes))


def _source(point: Point, points: Mapping[str, Point]) -> Point:
    """A script's arguments may spell out the layout, so the baseline's config speaks for the point."""
    return points.get(point.baseline or "", point)


def by_name(work: Sequence[WorkGroup]) -> dict[str, list[WorkGroup]]:
    found = defaultdict(list)
    for group in work:
        found[group.name].append(group)
    return found


def varying(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def pick(row: Row, keys: Sequence[str]) -> Row:
    return {key: row.get(key) for key in keys}


def row_name(row: Row, settings: Sequence[str]) -> str:
    return f"{row['point']} {assignments(pick(row, settings))}".strip()


def assignments(keys: Row) -> str:
    return " ".join(f"{key}={units.label(value)}" for key, value in keys.items() if value is not None)
