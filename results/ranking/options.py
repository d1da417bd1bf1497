"""This module groups rows into the tasks that `pick` decides. It reads measured and forecast rows alike."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from results.columns import Row
from results.errors import ShardsweepError
from results.keys import assignments, flatten, value_at
from results.ranking import ranker
from results.ranking.tasks import Basis, TaskGroup, by_basis, group_by_task, row_name, varying
from results.store import conditions
from results.store.identity import source_of, task_values
from results.store.records import Cell, Point, Status, has_random_weights
from results.store.traits import Kind, Objective
from results.tables.merge import Merge
from results.tables.rows import number

_LONGEST_VALUE = 120  # characters of a value in a title
_COMMAND_LINE = ("workload.args", "workload.command")


@dataclass(frozen=True, eq=False)
class Option:
    """An Option is a row, seen as one way to run a task."""

    merge: Merge
    point: Point
    row: Row
    name: str  # the point's id, followed by the settings that tell it from its rivals
    quality_from: "Option | None" = None  # for a forecast: the measured row with the same lossy methods

    @property
    def kind(self) -> str:
        return ranker.kind(self.row)

    @property
    def eligible(self) -> bool:
        """Return whether the row could win under some limits."""
        if self.kind == ranker.TOO_LARGE:  # the memory limit may be larger than the GPU that was forecast
            return self.latency_s > 0 and not ranker.is_bound(self.row)
        return self.kind in ranker.KINDS

    @property
    def forecast(self) -> bool:
        return self.point.forecast

    @property
    def lossy(self) -> bool:
        return ranker.is_lossy(self.row)

    @property
    def random_weights(self) -> bool:
        return any(has_random_weights(point.weights) for point in (self.point, self.reference) if point)

    @property
    def reference(self) -> Point | None:
        return self.merge.reference_of(self.point)

    @property
    def latency_s(self) -> float:
        return ranker.latency(self.row)

    @property
    def end_to_end_s(self) -> float | None:
        return known(number(self.row, "end_to_end_s"))

    @property
    def wait_s(self) -> float:
        """Return the time that a latency limit applies to: the end-to-end time, if it is known."""
        return self.end_to_end_s or self.latency_s

    @property
    def gpu_seconds(self) -> float:
        return number(self.row, "gpu_seconds_per_sample")

    @property
    def timed_bytes(self) -> float:
        """Return the timed runs' peak, plus CUDA's context, NCCL's buffers and torch's cache."""
        overhead = known(number(self.row, "forecast_overhead_bytes")) or 0
        in_use = known(number(self.row, "device_memory_bytes")) or 0
        return max(number(self.row, "peak_memory_bytes") + overhead, in_use)

    @property
    def card_bytes(self) -> float:
        """Return what each GPU must hold, with the text encoders and the VAE if they were measured."""
        return max(self.timed_bytes, known(number(self.row, "end_to_end_memory_bytes")) or 0)

    @property
    def differs_by_rounding(self) -> bool:
        """Return whether the row is exact, and the output check found it within rounding of one rank."""
        return self.kind == "exact" and not self.forecast

    @property
    def worst_psnr_db(self) -> float:
        return number(self.row, "worst_psnr_db")

    def figure(self, column: str) -> float:
        """Return the number in a column or a config key, or NaN if there is none."""
        return number(self.row if column in self.row else flatten(self.point.config), column)


@dataclass
class Task:
    """A Task holds the options that compete with each other. They may come from several folders."""

    name: str
    keys: Row  # the values that define it
    options: list[Option] = field(default_factory=list)
    title: str = ""
    basis: Basis = field(default_factory=Basis)

    @property
    def objective(self) -> Objective | None:
        return self.options[0].point.traits.objective

    @property
    def left_out(self) -> Counter[str]:
        """Count the rows that can never win, by their kind."""
        return Counter(option.kind for option in self.options if not option.eligible)


def options_of(merge: Merge, group: TaskGroup, across: Sequence[str] = ()) -> list[Option]:
    """Return an option for each row of a group that was not skipped. Its name shows the `across` keys too."""
    if not group.traits.ranked:
        return []
    first = merge.points[str(group.rows[0]["point"])]
    places = [key for key in group.keys if first.key(key).kind == Kind.PLACE]
    shown = list(dict.fromkeys([*group.settings, *places, *across]))
    options = []
    for row in group.rows:
        if row["status"] != Status.SKIPPED:
            point = merge.points[str(row["point"])]
            config = flatten(point.config) if across else {}
            cells = {key: _shortened(config[key]) for key in across if config.get(key) is not None}
            options.append(Option(merge, point, row, row_name(cells | row, shown)))
    return options


def find_tasks(merges: Sequence[Merge], across: Collection[str] = ()) -> list[Task]:
    """Return the tasks of these folders.

    Rows compete whatever device they ran on, and whatever their values of the `across` keys.
    """
    swept_by_user = {key for merge in merges for key in merge.folder.plan.swept_by_user}
    across = _keys_under(across, merges)
    versions_by_key: dict[str, list[Task]] = defaultdict(list)
    for merge in merges:
        found = []
        for group in _groups_by_sweep(merge, swept_by_user):
            if options := options_of(merge, group, across):
                keys = _defining_keys(merge, options[0].point, swept_by_user) | dict(group.version)
                found.append(Task(group.name, keys, options))
        if across:
            _keep_fixed_arguments(found)
        for task in found:
            task.keys = {key: value for key, value in task.keys.items() if key not in across}
            _join(versions_by_key[repr([task.name, sorted(task.keys.items())])], task)

    tasks = []
    for versions in versions_by_key.values():
        for task in versions:
            task.keys |= task.basis.version(other.basis for other in versions)
            tasks.append(task)
    for task in tasks:
        family = [other.keys for other in tasks if other.name == task.name]
        task.title = _title(task, family, swept_by_user)
    return tasks


def _keys_under(names: Collection[str], merges: Sequence[Merge]) -> list[str]:
    """Return the config keys that these names stand for. The name of a section stands for all its keys."""
    if not names:
        return []
    keys: dict[str, Any] = {}
    for merge in merges:
        for point in merge.points.values():
            keys |= flatten(point.config)
    found = []
    for name in names:
        matching = [key for key in keys if f"{key}.".startswith(f"{name}.")]
        if not matching:
            swept = dict.fromkeys(key for merge in merges for key in merge.folder.plan.swept)
            hint = f"; the swept keys are: {', '.join(swept)}" if swept else ""
            raise ShardsweepError(f"--across {name} names no key of these sweeps{hint}")
        found += matching
    return found


def _keep_fixed_arguments(tasks: list[Task]) -> None:
    """Reduce each task's command line to the words that all share, if its other keys decide the rest.

    A script's arguments spell out the flags that were swept, and would otherwise keep those apart.
    """
    for key in _COMMAND_LINE:
        scripts = [task for task in tasks if task.name == "script" and key in task.keys]
        all_keys = [task.keys for task in scripts]
        others = sorted({name for keys in all_keys for name in keys}.difference(_COMMAND_LINE))
        if _count_distinct(all_keys, others) < _count_distinct(all_keys, [*others, key]):
            continue  # the arguments were swept themselves
        sources = [source_of(task.options[0].point, task.options[0].merge.points) for task in scripts]
        lines = [value_at(source.config, key) for source in sources]
        shared = set.intersection(*map(set, lines)) if lines else set()
        for task, words in zip(scripts, lines, strict=True):
            task.keys[key] = _shortened([word for word in words if word in shared])


def basis_of(option: Option) -> Basis:
    """Return the code and the inputs that an option must share with its rivals."""
    basis = Basis.of(option.merge, option.point.id)
    # A machine's libraries and its release of shardsweep are part of the choice between folders.
    basis.code.pop("shardsweep", None)
    basis.timing = {key: value for key, value in basis.timing.items() if key[0] == conditions.SOURCE}
    return basis


def _join(versions: list[Task], new: Task) -> None:
    """Add the options of `new` to the version that ran the same code on the same inputs, or add a version."""
    for option in new.options:
        new.basis.absorb(basis_of(option))
    for version in versions:
        if not version.basis.differing(new.basis):
            version.options += new.options
            version.basis.absorb(new.basis)
            return
    versions.append(new)


def _groups_by_sweep(merge: Merge, swept_by_user: set[str]) -> Iterator[TaskGroup]:
    """Yield each task's rows as the sweeps that ran them had them, so that merging changes no pick."""
    for group in group_by_task(merge, swept_by_user):
        by_sweep = defaultdict(list)
        for row in group.rows:
            source_folder = str(row.get("merged_from")).rpartition(":")[0]
            by_sweep[source_folder].append(row)
        for rows in by_sweep.values():
            yield from by_basis(replace(group, rows=rows), merge)


def _defining_keys(merge: Merge, point: Point, swept_by_user: set[str]) -> Row:
    source = source_of(point, merge.points)
    keys = task_values(flatten(source.config), source.traits.keys, swept_by_user)
    if objective := source.traits.objective:
        keys["workload.objective"] = f"{objective.column}:{'max' if objective.maximise else 'min'}"
    return {name: _shortened(value) for name, value in keys.items()}


def _shortened(value: Any) -> Cell:
    """Return a value for a title. A long one, such as a list of prompts, is cut and ends in a digest."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    digest = hashlib.sha256(ascii(text).encode()).hexdigest()
    return f"{text[: _LONGEST_VALUE // 2]}… {digest[:8]}"


def _title(task: Task, family: list[Row], swept: set[str]) -> str:
    """Return a task's name, with enough keys to tell it from the other tasks of that name."""
    all_keys = dict.fromkeys(key for keys in family for key in keys)
    differing = varying(family, list(all_keys))
    shown: list[str] = []
    for key in sorted(differing, key=lambda key: key not in swept):
        if _count_distinct(family, [*shown, key]) > _count_distinct(family, shown):
            shown.append(key)
    values = assignments({key: task.keys.get(key) for key in shown})
    return f"{task.name}, {values}" if values else task.name


def _count_distinct(family: list[Row], keys: list[str]) -> int:
    return len({tuple(map(values.get, keys)) for values in family})


def known(figure: float) -> float | None:
    """Return the figure, or None in place of NaN."""
    return None if math.isnan(figure) else figure
