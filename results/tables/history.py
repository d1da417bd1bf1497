"""This module reads many sweep folders quickly, for `load`, `compare` and `report`.

Merging a folder reads every rank's record, which is too slow for a year of nightly sweeps. So when many
folders are read at once, each caches its rows, and helper processes share the filling of those caches.
"""

import hashlib
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from results import garbage, units
from results.columns import Row
from results.errors import ShardsweepError
from results.store import code
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.state import NO_RESULT
from results.tables import row_cache
from results.tables.merge import Merge
from results.tables.settings import method_cells, task_cells

CACHE_FROM = 10  # folders; reading fewer is quick anyway, and writes nothing

_FOLDERS_PER_PROCESS = 20  # for fewer, starting a process takes longer than it saves
_MOST_PROCESSES = 8


@dataclass
class Sweep:
    """A Sweep holds the rows of one folder, and the few facts about it that a history of sweeps needs."""

    folder: SweepFolder
    rows: dict[str, Row]  # as in `Merge.rows`, in the plan's order
    settings: dict[str, Row]  # the config keys of each point that are set, whether or not they were swept
    labels: list[str]  # the columns that the plan labels its points with
    swept: list[str]
    created: str
    forecast: bool
    environment: dict[str, str]
    code: dict[str, str]  # the digests of the sources that its ranks ran
    plan_key: str  # equal for two sweeps whose points have the same ids and configs
    damaged: list[str]  # the points that failed because one of their files cannot be read

    @cached_property
    def merge(self) -> Merge:
        """Return the folder's whole `Merge`, which is slow to read."""
        return Merge(self.folder)


@garbage.rare_collection()
def read_sweeps(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[Sweep], list[str]]:
    """Read sweep folders in the given order, each once. Also return a sentence for each that has a problem.

    A folder that cannot be read is left out, and one that is unfinished or partly damaged is kept. Raise
    `ShardsweepError` if no folder can be read.
    """
    folders: dict[str, SweepFolder] = {}
    for path in paths:
        folder = SweepFolder(path)
        folders.setdefault(os.path.realpath(folder.path), folder)
    if not folders:
        raise ShardsweepError("no sweep folder was given; name at least one")

    are_many = len(folders) >= CACHE_FROM
    cached = _read_cached(list(folders.values())) if are_many else {}
    sweeps: list[Sweep] = []
    problems: list[str] = []
    errors: list[str] = []
    for folder in folders.values():
        try:
            sweep = Sweep(folder, **(cached[folder] or _read(folder.path))) if are_many else _merged(folder)
        except (FolderError, OSError) as error:
            errors.append(_explain(folder, error))
            problems.append(f"{errors[-1]}, so it is left out.")
        else:
            sweeps.append(sweep)
            problems += _problems(sweep)
    if not sweeps:
        others = f", and none of the other {len(errors) - 1} can be read either" if len(errors) > 1 else ""
        raise FolderError(errors[0] + others)
    return sweeps, problems


def short_names(sweeps: Sequence[Sweep]) -> list[str]:
    """Return the name of each sweep's folder. If two are equal, return the paths from their common parent."""
    paths = [sweep.folder.path for sweep in sweeps]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    parent = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(parent)) for path in paths]


def _explain(folder: SweepFolder, error: FolderError | OSError) -> str:
    if isinstance(error, FolderError):
        return str(error)
    return f"{error.filename or folder.path} cannot be read: {error.strerror}"


def _problems(sweep: Sweep) -> Iterator[str]:
    statuses = Counter(row["status"] for row in sweep.rows.values())
    missing = [f"{statuses[status]} {status}" for status in NO_RESULT if statuses[status]]
    if missing:
        points = units.counted(len(sweep.rows), "point")
        yield f"{sweep.folder.path} is unfinished: it has {' and '.join(missing)} of {points}."
    if sweep.damaged:
        yield f"{sweep.folder.path} has missing or damaged files for {units.listed(sweep.damaged, 3)}."


def _merged(folder: SweepFolder) -> Sweep:
    """Return a folder's `Sweep`, which keeps its `Merge`. Those of many folders would fill the memory."""
    merge = Merge(folder)
    sweep = Sweep(folder, **_fields(merge))
    sweep.merge = merge
    return sweep


def _read(path: Path) -> dict[str, Any]:
    return _fields(Merge(SweepFolder(path)))


def _fields(merge: Merge) -> dict[str, Any]:
    """Return the fields of a merged folder's `Sweep`."""
    plan = merge.folder.plan
    settings: dict[str, Row] = {}
    for point, task, methods in zip(
        plan.points, task_cells(plan.points), method_cells(plan.points), strict=True
    ):
        settings[point.id] = {name: cell for name, cell in (task | methods).items() if cell is not None}
    configs = msgspec.json.encode([(point.id, point.config) for point in plan.points])
    return {
        "rows": {point: merge.rows[point] for point in merge.points},
        "settings": settings,
        "labels": list(dict.fromkeys(chain.from_iterable(point.labels for point in plan.points))),
        "swept": plan.swept,
        "created": plan.created,
        "forecast": plan.forecast,
        "environment": merge.environment(),
        "code": code.combined(state.code for state in merge.states.values()),
        "plan_key": hashlib.sha256(configs).hexdigest(),
        "damaged": merge.damaged(),
    }


def _read_cached(folders: Sequence[SweepFolder]) -> dict[SweepFolder, Any]:
    """Return the fields of each folder's `Sweep`, or None for a folder that the caller must read itself."""
    fields = {folder: row_cache.read(folder) for folder in folders}
    uncached = [folder for folder in folders if not fields[folder] and os.access(folder.path, os.W_OK)]
    cores = len(os.sched_getaffinity(0))
    processes = max(1, min(len(uncached) // _FOLDERS_PER_PROCESS, cores, _MOST_PROCESSES))
    with ExitStack() as helpers:
        for number in range(1, processes):
            with suppress(OSError):  # a helper only saves time
                helper = helpers.enter_context(_start_helper(uncached[number::processes]))
                helpers.push(partial(_stop_on_error, helper))
        for folder in uncached[::processes]:
            fields[folder] = _fill_cache(folder)
    for folder in uncached:
        fields[folder] = fields[folder] or row_cache.read(folder)
    return fields


def _fill_cache(folder: SweepFolder) -> Any:
    with suppress(FolderError, OSError):  # `read_sweeps` meets the error again, and reports it
        # What looks like damage may be a passing read error, after which no file has changed.
        return row_cache.fill(folder, partial(_read, folder.path), lambda fields: not fields["damaged"])
    return None


def _start_helper(folders: Sequence[SweepFolder]) -> "subprocess.Popen[bytes]":
    """Start a process that fills the caches of these folders.

    `multiprocessing` would either fork a notebook's threads, or run the user's script a second time.
    """
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *(folder.path for folder in folders)],
        cwd=Path(__file__).parents[2],  # so that it imports this very package
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _stop_on_error(helper: "subprocess.Popen[bytes]", error: type[BaseException] | None, *_: object) -> None:
    if error:
        helper.kill()


if __name__ == "__main__":
    with garbage.rare_collection():
        for argument in sys.argv[1:]:
            _fill_cache(SweepFolder(argument))
