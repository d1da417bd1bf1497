"""This module merges several sweep folders into a new one, and leaves them unchanged.

Each row keeps its figures, its baseline and its reference.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from launcher.growing.joining import Configs, renamed, require_same_reading
from results.store import retries
from results.store.files import write_json
from results.store.folder import SweepFolder
from results.store.masked_log import copy_masked
from results.store.memo import Memo
from results.store.origin import Origins
from results.store.records import Ending, Plan, Point, Status
from results.store.state import NO_RESULT, State
from results.tables.merge import Merge
from workloads.forecast.links import stored_sites
from workloads.spec import BadInput


@dataclass(frozen=True, eq=False)
class _Entry:
    """An _Entry is a point together with the source folder that it comes from."""

    source: Merge
    point: Point

    @property
    def state(self) -> State:
        return self.source.states[self.point.id]

    @property
    def has_result(self) -> bool:
        return self.state.status not in (*NO_RESULT, Status.SKIPPED)

    @property
    def machine(self) -> set[tuple[str, str]]:
        return {(record.host, record.device) for record in self.state.records}

    def __str__(self) -> str:
        return f"{self.point.id} of {self.source.folder.path}"


def merge(
    out: Path,
    sources: Sequence[Merge],
    keep_both: bool = False,
    amend: Callable[[SweepFolder], None] = lambda folder: None,
) -> SweepFolder:
    """Write the merged sweep in a hidden folder, let `amend` change it, and then move it to `out`."""
    _require_free(out, sources)
    plan, entries = _plan(sources, keep_both)
    # A directory that is there already is filled, not replaced: it may be a shell's, or a mount point.
    scratch = (out if out.exists() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}"
    try:
        folder = SweepFolder.create(scratch, plan)
        memo = Memo(folder.memo_file)  # its cached checks serve for outputs that have been deleted
        for number, source in enumerate(sources, 1):
            memo.adopt(source.folder.memo_file)
            _copy_history(source.folder, scratch / "sources" / str(number))
        memo.save()
        for point, entry in entries.items():
            if entry.has_result:
                _copy_point(entry, folder, point, f"sources/{sources.index(entry.source) + 1}")
        sites: dict[str, Any] = {}
        for source in reversed(sources):  # the first source's links win
            sites |= stored_sites(source.folder)
        if sites:
            write_json(folder.links_file, {"sites": sites})
        amend(folder)
        Merge(folder).write()
        if scratch.parent == out:
            for path in sorted(scratch.iterdir(), key=lambda path: path == folder.plan_file):  # the plan last
                path.rename(out / path.name)
        else:
            scratch.rename(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return SweepFolder(out)


def _require_free(out: Path, sources: Sequence[Merge]) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} is not an empty folder; name a new one first, then the sweeps to read")
    for source in sources:
        if out.is_relative_to(source.folder.path.resolve()):
            raise BadInput(f"{out} lies inside {source.folder.path}; name a folder outside the sweeps")


def _plan(sources: Sequence[Merge], keep_both: bool) -> tuple[Plan, dict[str, _Entry]]:
    """Return the merged plan, and the source entry of each of its points by id."""
    plans = [source.folder.plan for source in sources]
    kinds = {source.folder.plan.forecast: source.folder.path for source in sources}
    if len(kinds) > 1:
        raise BadInput(f"{kinds[True]} is a forecast and {kinds[False]} was measured; compare them instead")
    homes = {id(point): str(source.folder.path) for source in sources for point in source.points.values()}
    require_same_reading((point for plan in plans for point in plan.points), lambda point: homes[id(point)])
    configs = Configs(plans)
    entries = {source: _entries(source) for source in sources}
    all_entries = [entry for by_id in entries.values() for entry in by_id.values()]
    stands_for = _choose(all_entries, configs, keep_both)

    ids: dict[_Entry, str] = {}
    for by_id in entries.values():
        kept = [entry for entry in by_id.values() if stands_for[entry] is entry]
        earlier = [replace(entry.point, id=name) for entry, name in ids.items()]
        names = renamed([entry.point for entry in kept], earlier) if earlier else {}
        ids |= {entry: names.get(entry.point.id, entry.point.id) for entry in kept}

    def beside(entry: _Entry, point: str | None) -> _Entry | None:
        """Return the entry that gets the row of another point of the same source."""
        return stands_for[entries[entry.source][point]] if point else None

    origins = {source: Origins(source.files) for source in sources}
    points = []
    for entry, name in ids.items():
        baseline, reference = beside(entry, entry.point.baseline), beside(entry, entry.point.reference)
        # The point that replaces its reference may itself have a plainer reference.
        while reference and reference.point.reference not in (None, reference.point.id):
            reference = beside(reference, reference.point.reference)
        will_run_here = entry.state.status in NO_RESULT
        points.append(
            replace(
                entry.point,
                id=name,
                labels=entry.point.labels | {"merged_from": f"{entry.source.folder.path}:{entry.point.id}"},
                origin={} if will_run_here else origins[entry.source].to_keep(entry.point, entry.state),
                baseline=ids[baseline] if baseline else None,
                reference=ids[reference] if reference else None,
            )
        )
    points, swept = configs.labelled(points)
    commands = [command for plan in plans for command in plan.commands]
    plan = replace(
        plans[0],
        points=points,
        swept=swept,
        merged_keys=[key for key in swept if not any(key in plan.swept_by_user for plan in plans)],
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        isolate=any(plan.isolate for plan in plans),
        secrets=list(dict.fromkeys(name for plan in plans for name in plan.secrets or ())),
        later_commands=commands[1:],
    )
    return plan, {name: entry for entry, name in ids.items()}


def _entries(source: Merge) -> dict[str, _Entry]:
    return {point.id: _Entry(source, point) for point in source.points.values()}


def _choose(entries: list[_Entry], configs: Configs, keep_both: bool) -> dict[_Entry, _Entry]:
    """Map each entry to the entry that gets its row: itself, or an equal entry that makes it redundant."""
    used = set()  # the baselines and references of the rows that have a result
    for entry in entries:
        if entry.has_result:
            others_ids = {entry.point.baseline, entry.point.reference} - {entry.point.id}
            used |= {(entry.source, point_id) for point_id in others_ids}
    equal: dict[str, list[_Entry]] = defaultdict(list)
    chosen = {}
    for entry in sorted(entries, key=lambda entry: (not entry.has_result, bool(entry.point.skipped))):
        twins = equal[_identity(entry, configs)]
        others = [twin for twin in twins if twin.source is not entry.source]
        if entry.has_result:
            same = next((twin for twin in others if twin.state == entry.state), None)  # a copied folder
            if not (same or keep_both or entry.point.baseline == entry.point.id):
                _require_no_clash(entry, others)
        else:  # rows that were measured are not handed to another machine's baseline
            same = None if (entry.source, entry.point.id) in used else next(iter(others), None)
        chosen[entry] = same or entry
        if not same:
            twins.append(entry)
    return chosen


def _identity(entry: _Entry, configs: Configs) -> str:
    """Return a key that is equal for equal points. A lossy point's key includes its reference."""
    point = entry.point
    against = entry.source.points[point.reference] if point.lossy and point.reference else None
    return configs.identity(point) + (configs.identity(against) if against else "")


def _require_no_clash(entry: _Entry, twins: list[_Entry]) -> None:
    for twin in twins:
        if twin.state.status == entry.state.status == Status.OK and twin.machine == entry.machine:
            raise BadInput(
                f"{twin} and {entry} clash: they are one point, measured twice on one machine; "
                "--keep-both gives each a row"
            )


def _copy_history(source: SweepFolder, target: Path) -> None:
    """Copy the logs of a source's jobs and attempts to `target`, where `resume` and `cancel` ignore them."""
    for name in ("jobs", "attempts", "sources"):
        if (source.path / name).is_dir():
            _copy(source, source.path / name, target / name)


def _copy_point(entry: _Entry, folder: SweepFolder, point: str, history: str) -> None:
    files, old = entry.source.files, entry.point.id
    _copy(files, files.point_dir(old), folder.point_dir(point))
    for record in entry.state.records:
        folder.write_record(point, retries.moved(record, files.home(old), folder.home(point)))
    if "; see jobs/" in entry.state.reason:
        reason = entry.state.reason.replace("; see jobs/", f"; see {history}/jobs/")
        folder.write_ending(point, Ending(entry.state.status, reason))


def _copy(source: SweepFolder, directory: Path, target: Path) -> None:
    """Copy a directory and mask the secrets in its logs. Modes are dropped, as a source may be read-only."""
    target.mkdir(parents=True)
    for path in directory.iterdir():
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            _copy(source, path, target / path.name)
        elif path.suffix in (".log", ".sh"):
            copy_masked(path, target / path.name, source.secrets)
        else:
            shutil.copyfile(path, target / path.name)
