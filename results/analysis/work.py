"""Pieces of work: the rows that compute the same thing, and so can be set against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from results import units
from results.keys import as_text
from results.store.records import Cell, Point
from results.tables.merge import Merge
from results.tables.rows import Row

_LAYOUT = ("parallel", "n_gpus")
# These change how a point is run or timed, not what it computes. Who sweeps NCCL's settings wants them to
# compete, as layouts do.
SETTINGS = ("env", "repeats", "warmup_runs", "timeout", "profile")
_OWN_SETTINGS = {
    "diffusion": ("workload.attention",),
    "attention": ("workload.backend", "compile"),  # only some backends are compiled
}


@dataclass(frozen=True)
class WorkGroup:
    workload: str
    name: str  # of its workload and model
    keys: Row  # the swept keys that tell it from the other pieces of its workload and model
    settings: list[str]  # the swept keys, layout aside, that tell its rows apart
    rows: list[Row]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, assignments(self.keys)]))


def work_groups(merge: Merge) -> list[WorkGroup]:
    """In the plan's order."""
    groups: dict[str, list[Row]] = defaultdict(list)
    labels: dict[str, Row] = {}
    for point in merge.points.values():
        work = work_of(point, merge.points)
        groups[work].append(merge.rows[point.id])
        labels.setdefault(work, _source(point, merge.points).labels)

    families: dict[tuple[Cell, Cell], list[str]] = defaultdict(list)
    for work, own in labels.items():
        families[own["workload"], own.get("model")].append(work)
    found = {}
    for (workload, model), works in families.items():
        swept = varying([labels[work] for work in works], merge.folder.plan.swept)
        keys = [key for key in swept if _is_work(key, workload)]
        swept = varying([row for work in works for row in groups[work]], merge.folder.plan.swept)
        settings = [key for key in swept if not _is_work(key, workload)]
        name = f"{workload}, {model}" if model else str(workload)
        for work in works:
            found[work] = WorkGroup(str(workload), name, pick(labels[work], keys), settings, groups[work])
    return [found[work] for work in groups]


def work_of(point: Point, points: Mapping[str, Point]) -> str:
    """Equal for the points of one piece of work. `points` is the whole plan, by id."""
    source = _source(point, points)
    config, workload = as_text(source.config), source.labels["workload"]
    return repr(sorted((key, text) for key, text in config.items() if _is_work(key, workload)))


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


def _is_work(key: str, workload: Cell) -> bool:
    return key.partition(".")[0] not in _LAYOUT + SETTINGS and key not in _OWN_SETTINGS.get(str(workload), ())
