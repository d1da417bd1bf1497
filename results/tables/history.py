"""This module reads many sweep folders quickly, for `load`, `compare` and `report`.

Merging a folder reads every rank's record, which is too slow for a year of nightly sweeps. So when many
folders are read at once, each keeps its rows in a cache file, which is valid until any of its files changes.
"""

import hashlib
import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from results import units
from results.columns import Row
from results.errors import ShardsweepError
from results.store import code
from results.store.files import FolderError, atomically
from results.store.folder import SweepFolder
from results.store.state import NO_RESULT
from results.tables.merge import Merge
from results.tables.settings import method_cells, task_cells

CACHE_FROM = 10  # folders; reading fewer is quick anyway, and writes nothing

_CACHE_FILE = ".rows"
# File times advance in ticks, so a file this young could change again and keep its time.
_SETTLING_S = 2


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
        """The folder's whole `Merge`, which is slow to read."""
        return Merge(self.folder)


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

    read = _read_through_cache if len(folders) >= CACHE_FROM else _read
    sweeps: list[Sweep] = []
    problems: list[str] = []
    errors: list[str] = []
    for folder in folders.values():
        try:
            sweeps.append(read(folder))
        except (FolderError, OSError) as error:
            errors.append(_explain(folder, error))
            problems.append(f"{errors[-1]}, so it is left out.")
        else:
            problems += _problems(sweeps[-1])
    if not sweeps:
        others = f", and none of the other {len(errors) - 1} can be read either" if len(errors) > 1 else ""
        raise FolderError(errors[0] + others)
    return sweeps, problems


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


def _read(folder: SweepFolder) -> Sweep:
    merge = Merge(folder)
    plan = folder.plan
    settings: dict[str, Row] = {}
    for point, task, methods in zip(
        plan.points, task_cells(plan.points), method_cells(plan.points), strict=True
    ):
        settings[point.id] = {name: cell for name, cell in (task | methods).items() if cell is not None}
    configs = msgspec.json.encode([(point.id, point.config) for point in plan.points])
    return Sweep(
        folder,
        rows={point: merge.rows[point] for point in merge.points},
        settings=settings,
        labels=list(dict.fromkeys(chain.from_iterable(point.labels for point in plan.points))),
        swept=plan.swept,
        created=plan.created,
        forecast=plan.forecast,
        environment=merge.environment(),
        code=code.combined(state.code for state in merge.states.values()),
        plan_key=hashlib.sha256(configs).hexdigest(),
        damaged=merge.damaged(),
    )


def _read_through_cache(folder: SweepFolder) -> Sweep:
    """Return the sweep from its cache file if that is valid. Otherwise read it, and try to cache it."""
    if not folder.plan_file.is_file():  # some other directory, which may be huge
        return _read(folder)
    # The files are listed first, so that a change while they are read invalidates the cache.
    now = time.time()
    try:
        files = sorted(_file_stamps(str(folder.path)))
    except OSError:  # a file was replaced meanwhile, or a directory is unreadable
        return _read(folder)
    key = hashlib.sha256(repr((_version(), os.path.realpath(folder.path), files)).encode()).hexdigest()
    cache_file = folder.path / _CACHE_FILE

    with suppress(OSError, ValueError, TypeError, KeyError, zlib.error):  # zlib's checksum detects damage
        stored = json.loads(zlib.decompress(cache_file.read_bytes()))
        if stored["key"] == key:
            return Sweep(folder, **folder.secrets.mask(stored["sweep"]))

    sweep = _read(folder)
    last_change_s = max(stamp[-1] for stamp in files) / 1e9
    if last_change_s < now - _SETTLING_S:
        fields = {name: value for name, value in vars(sweep).items() if name != "folder"}
        with suppress(OSError), atomically(cache_file) as scratch:  # the folder may be read-only
            scratch.write_bytes(zlib.compress(json.dumps({"key": key, "sweep": fields}).encode(), 1))
    del folder.plan  # hundreds of plans would take gigabytes
    return sweep


def _file_stamps(directory: str, depth: int = 0) -> Iterator[tuple[Any, ...]]:
    """Yield the path, inode, size and times of everything under a directory, except for the cache file."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if depth == 0 and entry.name.startswith((_CACHE_FILE, f".{_CACHE_FILE}")):
                continue
            try:
                stat = entry.stat()
            except FileNotFoundError:  # a link to nothing
                continue
            yield entry.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            # Within a point's directory, a program may have left a link to a whole data set.
            if entry.is_dir(follow_symlinks=depth < 2):
                yield from _file_stamps(entry.path, depth + 1)


@cache
def _version() -> str:
    """Return a digest of this package's sources, since another version may build other rows."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
