"""Rows as ways to do a work, with the same figures whether they were measured or forecast."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from results.analysis import verdict
from results.analysis.work import Basis, WorkGroup, assignments, row_name, varying, work_groups
from results.forecast import ranking
from results.keys import flatten
from results.store import conditions
from results.store.migrations import IMPLIED
from results.store.records import Cell, Point, Status, has_random_weights
from results.store.references import setting
from results.store.traits import Kind, Match
from results.tables.merge import Merge
from results.tables.reference import samples
from results.tables.rows import Row, number

_LONGEST = 120  # characters of a value in a title
_WORK_WITHOUT_COLUMN = ("model.cfg", "model.packing")  # unlike a model's defaults, they change a run


@dataclass(frozen=True, eq=False)
class Option:
    merge: Merge
    point: Point
    row: Row
    name: str  # its point, with the settings that tell it from others
    kind: str  # as the verdict has it

    @property
    def eligible(self) -> bool:
        """Whether it could win under some limits. A forecast's own GPU may be smaller than the limit."""
        sized = self.kind == ranking.TOO_LARGE and self.latency_s > 0 and not verdict.is_bound(self.row)
        return self.kind in verdict.KINDS or sized

    @property
    def forecast(self) -> bool:
        return self.point.forecast

    @property
    def lossy(self) -> bool:
        return verdict.is_lossy(self.row)

    @property
    def random_weights(self) -> bool:
        return any(has_random_weights(one.weights) for one in (self.point, self.reference) if one)

    @property
    def reference(self) -> Point | None:
        return self.merge.reference_of(self.point)

    @property
    def latency_s(self) -> float:
        return ranking.latency(self.row) if self.forecast else verdict.latency(self.row)

    @property
    def interval(self) -> tuple[float, float]:
        if self.forecast:
            return ranking.interval(self.row)
        return number(self.row, "latency_low_s"), number(self.row, "latency_high_s")

    @property
    def gpus_per_sample(self) -> float:
        return self.point.n_gpus / samples(self.point, self.row)

    @property
    def gpu_seconds(self) -> float:
        return self.latency_s * self.gpus_per_sample

    @property
    def memory_bytes(self) -> float:
        return number(self.row, "forecast_peak_memory_bytes" if self.forecast else "peak_memory_bytes")

    @property
    def card_bytes(self) -> float:
        """What its GPU must hold: the peak, with CUDA's context, NCCL's buffers and torch's cache."""
        if self.forecast:
            return self.memory_bytes + (known(number(self.row, "forecast_overhead_bytes")) or 0)
        return max(self.memory_bytes, known(number(self.row, "device_memory_bytes")) or 0)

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


def options_of(merge: Merge, group: WorkGroup) -> list[Option]:
    kind = ranking.kind if merge.folder.plan.forecast else verdict.kind
    rows = [row for row in group.rows if row["status"] != Status.SKIPPED and group.traits.ranked]
    places = [
        key for key in group.keys if merge.points[str(group.rows[0]["point"])].key(key).kind == Kind.PLACE
    ]
    return [
        Option(merge, merge.points[str(row["point"])], row, row_name(row, group.settings + places), kind(row))
        for row in rows
    ]


def works(merges: Sequence[Merge]) -> list[Work]:
    """Where rows ran does not divide a work here: that is part of the choice."""
    alike: dict[str, list[Work]] = defaultdict(list)
    for merge in merges:
        for group in work_groups(merge):
            if options := options_of(merge, group):
                keys = _defining_keys(merge, options[0].point) | dict(group.version)
                _join(alike[repr([group.name, sorted(keys.items())])], Work(group.name, keys, options))
    found = []
    for versions in alike.values():
        for work in versions:
            work.keys |= work.basis.version(other.basis for other in versions)
            found.append(work)
    swept = {key for merge in merges for key in merge.folder.plan.swept}
    for work in found:
        work.title = _title(work, [other.keys for other in found if other.name == work.name], swept)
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


def _defining_keys(merge: Merge, point: Point) -> Row:
    """Less a model's defaults and where files lay, so that two releases or machines agree on them."""
    source = merge.points[point.reference or point.baseline or point.id]
    telling = {*merge.folder.plan.swept, *_WORK_WITHOUT_COLUMN}
    keys = {
        name: value
        for name, value in flatten(source.config).items()
        if (key := source.key(name)).kind == Kind.WORK
        and (name in telling or key.match == Match.ALWAYS or (key.column and key.match != Match.NEVER))
        and value not in (None, IMPLIED.get(name))
    }
    if path := setting(source.config, "workload.path"):  # its name tells one script from another
        keys.setdefault("workload.path", PurePath(str(path)).name)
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
