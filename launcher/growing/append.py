"""This module implements `append=true`: it adds to a stored plan the points of a new plan that it lacks."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.grids import Request
from launcher.growing.joining import Configs, renamed, require_same_reading
from results.keys import flatten, is_layout
from results.store.alignment import aligned
from results.store.identity import point_key, task_key
from results.store.records import Plan, Point, one_line
from results.store.secrets import PLACEHOLDER, PREFIX
from results.store.traits import Kind
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput

# Choosing from a config group counts as setting this key, but not the other keys in the group's file.
_GROUPS = {
    "workload": "workload.name",
    "model": "model.name",
    "launcher": "launcher.name",
    "site": "launcher",
}
# Decoding is not timed, so a stored point serves with or without it, unless the command sets the key.
_ONLY_IF_NAMED = {"workload.decode"}


@dataclass(frozen=True)
class Grown:
    """A Grown holds the plan after appending, with notes for the user."""

    plan: Plan
    ids: dict[str, str]  # maps the id of each requested point to its id in `plan`
    notes: list[str]


def grow(stored: Plan, asked: Plan, request: Request) -> Grown:
    """Return the stored plan with the new points.

    Raise `BadInput` if they would change a stored point's meaning.
    """
    ours, theirs = asked.points[0].launcher, stored.points[0].launcher
    if ours != theirs:
        raise BadInput(f"the sweep has launcher={theirs}, and cannot take points of launcher={ours}")
    stored_points, asked_points = aligned(stored.points, asked.points)
    stored, asked = replace(stored, points=stored_points), replace(asked, points=asked_points)
    old = {id(point) for point in stored.points}
    require_same_reading(
        stored.points + asked.points, lambda p: "the sweep" if id(p) in old else "this command"
    )

    named = _named_keys(request, asked)
    configs = Configs([stored, asked], ignored=_ONLY_IF_NAMED - named)
    ids = _stored_twins(stored, asked, configs)
    notes = _unknown_secrets([point for point in asked.points if point.id in ids])
    references = _stored_references(stored, asked, configs)
    _require_same_pricing(stored, asked, ids, references, request)
    new = [point for point in asked.points if point.id not in ids]
    needed = {point.baseline for point in new if not point.added}
    needless = {point.id for point in new if point.added and point.id in references} - needed
    new = [point for point in new if point.id not in needless]
    if not new:
        return Grown(stored, ids, notes)
    _require_asked_for(new, stored, configs, named)
    if any("degree" in point.labels for point in stored.points):
        new = [_with_degree(point, request) for point in new]
    ids |= renamed(new, stored.points)
    reference_ids = ids | references
    added = []
    for point in new:
        baseline, reference = ids.get(point.baseline or ""), reference_ids.get(point.reference or "")
        added.append(replace(point, id=ids[point.id], baseline=baseline, reference=reference))
    points, swept = configs.labelled(stored.points + added, named)
    request.require_room_for(len(points))
    plan = replace(
        stored,
        points=points,
        swept=swept,
        directory=_directory(stored, asked, new),
        secrets=list(dict.fromkeys([*(stored.secrets or ()), *(asked.secrets or ())])),
        later_commands=[*stored.later_commands, asked.command],
    )
    return Grown(plan, ids, notes)


def _stored_twins(stored: Plan, asked: Plan, configs: Configs) -> dict[str, str]:
    """Map each requested point to the equal stored point. A skipped point never replaces a runnable one."""
    known: dict[str, Point] = {}
    for point in sorted(stored.points, key=lambda point: bool(point.skipped)):
        known.setdefault(configs.identity(point), point)
    twins = {}
    for point in asked.points:
        twin = known.get(configs.identity(point))
        if twin and (point.skipped or not twin.skipped):
            twins[point.id] = twin.id
    return twins


def _unknown_secrets(twins: list[Point]) -> list[str]:
    """Return a note if points were matched without their secrets, of which not even a digest is stored."""
    variables = dict.fromkeys(name for point in twins for name in PLACEHOLDER.findall(str(point.config)))
    names = " and ".join(variable.removeprefix(PREFIX) for variable in variables)
    note = (
        f"the sweep does not store the secret {names}, so another value of it makes no new point. "
        "To add one, list the earlier value and then the new one under -m"
    )
    return [note] if names else []


def _stored_references(stored: Plan, asked: Plan, configs: Configs) -> dict[str, str]:
    """Map each new reference to the stored reference of its task, so that no task gets a second one."""

    def tasks_of_references(points: list[Point]) -> dict[str, str]:
        references = [point for point in points if point.reference == point.id]
        return {point.id: task_key(configs.flat(point), point.traits.keys) for point in references}

    known: dict[str, str] = {}
    for point_id, task in tasks_of_references(
        [point for point in stored.points if not point.skipped]
    ).items():
        known.setdefault(task, point_id)
    return {
        point_id: known[task] for point_id, task in tasks_of_references(asked.points).items() if task in known
    }


def _require_same_pricing(
    stored: Plan, asked: Plan, ids: dict[str, str], references: dict[str, str], request: Request
) -> None:
    """Raise `BadInput` if a key would be a lossy method for some points and part of the task for others."""
    points = {point.id: point for point in stored.points}
    workloads = {point.labels["workload"] for point in asked.points}
    for old in (point for point in stored.points if point.labels["workload"] in workloads):
        for key in old.lossy:
            if old.key(key).kind != Kind.LOSSY and key not in request.reference:
                raise BadInput(
                    f"the sweep prices {key} against {old.reference}; repeat its +reference.{key}=VALUE"
                )
    for point in asked.points:
        twin = points.get(ids.get(point.id, ""))
        if twin is None or not twin.reference or not (point.lossy or twin.lossy):
            continue
        if references.get(point.reference or "") != twin.reference:
            raise BadInput(
                f"append would change what {twin.id} means: its reference is {twin.reference}; "
                "keep to that one, or start a new sweep"
            )


def _with_degree(point: Point, request: Request) -> Point:
    """Label a point with the command's single `degree`, because the stored points have that column."""
    axis = request.grids[0].get("degree")
    degree = None if axis is None else axis.override.value()
    if "degree" in point.labels or not isinstance(degree, int):
        return point
    return replace(point, labels=point.labels | {"degree": 1 if point.added else degree})


def _named_keys(request: Request, asked: Plan) -> set[str]:
    """Return the keys that the command or its experiment sets."""
    given = {_GROUPS.get(key, key) for grid in (*request.grids, request.reference) for key in grid}
    leaves = {leaf for point in asked.points for leaf in flatten(point.config)}
    return given | {leaf for leaf in leaves for key in given if leaf.startswith(f"{key}.")}


def _require_asked_for(new: list[Point], stored: Plan, configs: Configs, named: Collection[str]) -> None:
    """Raise `BadInput` if a new point differs from a stored one only in keys that nobody set or swept.

    In that case an override was left out, or a config file, a default or a checkpoint has changed.
    """
    telling = {"workload.name", "model.name", *named, *configs.swept}

    def outline(point: Point) -> str:
        flat = configs.flat(point)
        return point_key({key: value for key, value in flat.items() if key in telling or is_layout(key)})

    lookalikes = {outline(point): point for point in reversed(stored.points) if not point.skipped}
    for point in new:
        other = None if point.skipped else lookalikes.get(outline(point))
        if other:
            here, there = configs.flat(point), configs.flat(other)
            key = next(key for key in there | here if repr(here.get(key)) != repr(there.get(key)))
            was, now = (one_line(str(flat.get(key, "unset")), 60) for flat in (there, here))
            raise BadInput(
                f"append would change what {other.id} means: its {key} is {was}, and here {now}; "
                f"set {key}, to the first to reuse that point or to the second to add one"
            )


def _directory(stored: Plan, asked: Plan, new: list[Point]) -> str:
    """Return the working directory of the ranks. A sweep has only one, and imports users' modules from it."""
    if not Path(stored.directory).is_dir():
        return asked.directory
    if stored.directory != asked.directory and any(spec_of(p.config).user_code(config_of(p)) for p in new):
        raise BadInput(f"the sweep imports your code from {stored.directory}; append from there")
    return stored.directory
