"""Rows as ways to do a work, with the same figures whether they were measured or forecast."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from results.columns import Row
from results.keys import flatten
from results.ranking import ranker
from results.ranking.tasks import Basis, TaskGroup, assignments, by_basis, group_by_task, row_name, varying
from results.store import conditions
from results.store.identity import source_of, task_values
from results.store.records import Cell, Point, Status, has_random_weights
from results.store.traits import Kind
from results.tables.merge import Merge
from results.tables.rows import number

_BESIDE_PEAK = ("forecast_overhead_bytes", "device_memory_bytes")
_LONGEST = 120  # characters of a value in a title


@dataclass(frozen=True, eq=False)
class Option:
    merge: Merge
    point: Point
    row: Row
    name: str  # its point, with the settings that tell it from others

    @property
    def kind(self) -> str:
        return ranker.kind(self.row)

    @property
    def eligible(self) -> bool:
        """Whether it could win under some limits. A forecast's own GPU may be smaller than the limit."""
        sized = self.kind == ranker.TOO_LARGE and self.latency_s > 0 and not ranker.is_bound(self.row)
        return self.kind in ranker.KINDS or sized

    @property
    def forecast(self) -> bool:
        return self.point.forecast

    @property
    def lossy(self) -> bool:
        return ranker.is_lossy(self.row)

    @property
    def random_weights(self) -> bool:
        return any(has_random_weights(one.weights) for one in (self.point, self.reference) if one)

    @property
    def reference(self) -> Point | None:
        return self.merge.reference_of(self.point)

    @property
    def latency_s(self) -> float:
        return ranker.latency(self.row)

    @property
    def gpu_seconds(self) -> float:
        return number(self.row, "gpu_seconds_per_sample")

    @property
    def card_bytes(self) -> float:
        """What its GPU must hold: the peak, with CUDA's context, NCCL's buffers and torch's cache."""
        overhead, in_use = (known(number(self.row, name)) or 0 for name in _BESIDE_PEAK)
        return max(number(self.row, "peak_memory_bytes") + overhead, in_use)

    @property
    def differs_by_rounding(self) -> bool:
        """Whether it has no lossy method, and the output check found it within rounding of one rank."""
        return self.kind == "exact" and not self.forecast

    @property
    def worst_psnr_db(self) -> float:
        return number(self.row, "worst_psnr_db")


@dataclass
class Work:
    """The options for one work, from any number of folders."""

    name: str
    keys: Row  # all that define it
    options: list[Option] = field(default_factory=list)
    title: str = ""
    basis: Basis = field(default_factory=Basis)

    @property
    def left_out(self) -> Counter[str]:
        """The rows that can never win, by kind."""
        return Counter(option.kind for option in self.options if not option.eligible)


def options_of(merge: Merge, group: TaskGroup) -> list[Option]:
    rows = [row for row in group.rows if row["status"] != Status.SKIPPED and group.traits.ranked]
    places = [
        key for key in group.keys if merge.points[str(group.rows[0]["point"])].key(key).kind == Kind.PLACE
    ]
    return [
        Option(merge, merge.points[str(row["point"])], row, row_name(row, group.settings + places))
        for row in rows
    ]


def works(merges: Sequence[Merge]) -> list[Work]:
    """Where rows ran does not divide a work here: that is part of the choice."""
    alike: dict[str, list[Work]] = defaultdict(list)
    swept_by_user = {key for merge in merges for key in merge.folder.plan.swept_by_user}
    for merge in merges:
        for group in _versions(merge, swept_by_user):
            if options := options_of(merge, group):
                keys = _defining_keys(merge, options[0].point, swept_by_user) | dict(group.version)
                _join(alike[repr([group.name, sorted(keys.items())])], Work(group.name, keys, options))
    found = []
    for versions in alike.values():
        for work in versions:
            work.keys |= work.basis.version(other.basis for other in versions)
            found.append(work)
    for work in found:
        work.title = _title(work, [other.keys for other in found if other.name == work.name], swept_by_user)
    return found


def _join(versions: list[Work], new: Work) -> None:
    """Add the options of `new` to the version that ran the same code on the same inputs, or add a version."""
    for option in new.options:
        basis = Basis.of(option.merge, option.point.id)
        # A machine's libraries and its release of shardsweep are part of the choice between folders.
        basis.code.pop("shardsweep", None)
        basis.timing = {key: value for key, value in basis.timing.items() if key[0] == conditions.SOURCE}
        new.basis.absorb(basis)
    if same := next((work for work in versions if not work.basis.differing(new.basis)), None):
        same.options += new.options
        same.basis.absorb(new.basis)
    else:
        versions.append(new)


def _versions(merge: Merge, swept_by_user: set[str]) -> Iterator[TaskGroup]:
    """Yield each task's rows as the sweeps that ran them had them, so that merging changes no pick."""
    for group in group_by_task(merge, swept_by_user):
        by_sweep = defaultdict(list)
        for row in group.rows:
            by_sweep[str(row.get("merged_from")).rpartition(":")[0]].append(row)
        for rows in by_sweep.values():
            yield from by_basis(replace(group, rows=rows), merge)


def _defining_keys(merge: Merge, point: Point, swept_by_user: set[str]) -> Row:
    source = source_of(point, merge.points)
    keys = task_values(flatten(source.config), source.traits.keys, swept_by_user)
    if objective := source.traits.objective:
        keys["workload.objective"] = f"{objective.column}:{'max' if objective.maximise else 'min'}"
    return {name: _brief(value) for name, value in keys.items()}


def _brief(value: Any) -> Cell:
    """A value for a title, where a long one, such as a list of prompts, ends in a digest of the whole."""
    if isinstance(value, int | float):
        return value
    if len(text := str(value)) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}… {hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"


def _title(work: Work, family: list[Row], swept: set[str]) -> str:
    """Its name, and enough keys to tell it from the other works of that name."""
    differ = varying(family, list(dict.fromkeys(key for keys in family for key in keys)))
    telling: list[str] = []
    for key in sorted(differ, key=lambda key: key not in swept):
        if _distinct(family, [*telling, key]) > _distinct(family, telling):
            telling.append(key)
    return ", ".join(filter(None, [work.name, assignments({key: work.keys.get(key) for key in telling})]))


def _distinct(family: list[Row], keys: list[str]) -> int:
    return len({tuple(map(one.get, keys)) for one in family})


def known(figure: float) -> float | None:
    return None if math.isnan(figure) else figure
