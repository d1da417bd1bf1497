"""`append=true`: a stored plan, with the points of a new one that it lacks."""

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

# The key that choosing from a group stands for. What else the group's file sets, nobody typed.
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
    plan: Plan
    ids: dict[str, str]  # in `plan`, of each point that was asked for, by its id in the new plan
    notes: list[str]


def grow(stored: Plan, asked: Plan, request: Request) -> Grown:
    """Raises `BadInput` if the new points would change what the stored ones mean."""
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
    needless = {p.id for p in new if p.added and p.id in references and p.id not in needed}
    new = [point for point in new if point.id not in needless]
    if not new:
        return Grown(stored, ids, notes)
    _require_asked_for(new, stored, configs, named)
    if any("degree" in point.labels for point in stored.points):
        new = [_with_degree(point, request) for point in new]
    ids |= renamed(new, stored.points)
    added = [
        replace(
            point,
            id=ids[point.id],
            baseline=ids.get(point.baseline or ""),
            reference=(references if point.reference in references else ids).get(point.reference or ""),
        )
        for point in new
    ]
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
    """The stored point for each new one that has one. A skipped row does not stand for one that can run."""
    known: dict[str, Point] = {}
    for point in sorted(stored.points, key=lambda point: bool(point.skipped)):
        known.setdefault(configs.identity(point), point)
    twins = ((point, known.get(configs.identity(point))) for point in asked.points)
    return {point.id: twin.id for point, twin in twins if twin and (point.skipped or not twin.skipped)}


def _unknown_secrets(twins: list[Point]) -> list[str]:
    """Say that points were matched without their secrets. Even a digest would give a short one away."""
    variables = dict.fromkeys(name for point in twins for name in PLACEHOLDER.findall(str(point.config)))
    names = " and ".join(variable.removeprefix(PREFIX) for variable in variables)
    note = (
        f"the sweep does not store the secret {names}, so another value of it makes no new point. "
        "To add one, list the earlier value and then the new one under -m"
    )
    return [note] if names else []


def _stored_references(stored: Plan, asked: Plan, configs: Configs) -> dict[str, str]:
    """For each new reference whose work has one already, that one. A work never gets a second."""

    def work(point: Point) -> str:
        return task_key(configs.flat(point), point.traits.keys)

    known = {work(p): p.id for p in reversed(stored.points) if p.reference == p.id and not p.skipped}
    return {p.id: known[work(p)] for p in asked.points if p.reference == p.id and work(p) in known}


def _require_same_pricing(
    stored: Plan, asked: Plan, ids: dict[str, str], references: dict[str, str], request: Request
) -> None:
    """Refuse to take a key as a lossy method for some of a workload's points, and as work for others."""
    points, workloads = {p.id: p for p in stored.points}, {p.labels["workload"] for p in asked.points}
    for old in (point for point in stored.points if point.labels["workload"] in workloads):
        for key in old.lossy:
            if old.key(key).kind != Kind.LOSSY and key not in request.reference:
                raise BadInput(
                    f"the sweep prices {key} against {old.reference}; repeat its +reference.{key}=VALUE"
                )
    for point in asked.points:
        twin = points.get(ids.get(point.id, ""))
        if (
            twin
            and twin.reference
            and (point.lossy or twin.lossy)
            and references.get(point.reference or "") != twin.reference
        ):
            raise BadInput(
                f"append would change what {twin.id} means: its reference is {twin.reference}; "
                "keep to that one, or start a new sweep"
            )


def _with_degree(point: Point, request: Request) -> Point:
    """Label a point with its `degree`, which no config holds, though the command gave only one."""
    axis = request.grids[0].get("degree")
    if "degree" in point.labels or axis is None or not isinstance(degree := axis.override.value(), int):
        return point
    return replace(point, labels=point.labels | {"degree": 1 if point.added else degree})


def _named_keys(request: Request, asked: Plan) -> set[str]:
    """The keys that the command, or its experiment, sets."""
    given = {_GROUPS.get(key, key) for grid in (*request.grids, request.reference) for key in grid}
    leaves = {leaf for point in asked.points for leaf in flatten(point.config)}
    return given | {leaf for leaf in leaves for key in given if leaf.startswith(f"{key}.")}


def _require_asked_for(new: list[Point], stored: Plan, configs: Configs, named: Collection[str]) -> None:
    """Refuse a point that reads as a stored one, and differs only in keys that nobody set or swept.

    An override was then left out, or a config file, a default or a checkpoint has changed.
    """
    telling = {"workload.name", "model.name", *named, *configs.swept}

    def outline(point: Point) -> str:
        return point_key({k: v for k, v in configs.flat(point).items() if k in telling or is_layout(k)})

    lookalikes = {outline(point): point for point in reversed(stored.points) if not point.skipped}
    for point in new:
        if not point.skipped and (other := lookalikes.get(outline(point))):
            here, there = configs.flat(point), configs.flat(other)
            key = next(key for key in there | here if repr(here.get(key)) != repr(there.get(key)))
            was, now = (one_line(str(flat.get(key, "unset")), 60) for flat in (there, here))
            raise BadInput(
                f"append would change what {other.id} means: its {key} is {was}, and here {now}; "
                f"set {key}, to the first to reuse that point or to the second to add one"
            )


def _directory(stored: Plan, asked: Plan, new: list[Point]) -> str:
    """Where ranks run. It is one for the sweep, and users' modules are looked for there."""
    if not Path(stored.directory).is_dir():
        return asked.directory
    if stored.directory != asked.directory and any(spec_of(p.config).user_code(config_of(p)) for p in new):
        raise BadInput(f"the sweep imports your code from {stored.directory}; append from there")
    return stored.directory
