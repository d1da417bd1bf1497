"""This module plans a sweep: it checks every point, merges equal ones, and adds baselines and references."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from launcher.config import submitit_keys
from launcher.config.compose import Composer
from launcher.config.grids import Request
from launcher.config.overrides import Axis
from launcher.planning.drafts import Draft, Drafter
from launcher.planning.references import References
from parallel.layout import AXES, OPTIONS, Layout
from results.keys import as_cell, flatten
from results.store.records import Cell, Plan, Point
from results.store.traits import Objective
from workloads.spec import BadInput, allow_imports_from

# The layout's columns already show these keys.
_LAYOUT_KEYS = {"parallel", "parallel.preset", "n_gpus", *(f"parallel.{axis}" for axis in AXES)}
_PACKAGES = {"site": "launcher"}  # a group whose keys land under another name


def make_plan(composer: Composer, request: Request, command: Sequence[str] = ()) -> Plan:
    """Return the plan of a request, or raise `BadInput`. `command` is stored in it as what the user typed."""
    allow_imports_from(Path.cwd())
    drafter = Drafter(request.settings)
    for lines in request.oversized_points():  # these fail now, and not after thousands of sound points
        list(drafter.drafts(composer.point(lines)))
    drafts: dict[str, Draft] = {}
    references = References(composer, request, drafter)
    for lines in request.points():
        for draft in drafter.drafts(composer.point(lines)):
            if draft.key in drafts:
                continue
            drafts[draft.key] = draft
            if draft.baseline:
                references.consider(draft, lines)
        request.require_room_for(len(drafts))
    _require_one_objective(drafts.values())
    _check_translations(composer, drafts.values(), request.settings.append)

    planned = set(drafts)
    if request.settings.baseline:
        planned |= {draft.baseline.key for draft in drafts.values() if draft.baseline}
    chosen = references.choose(planned)
    ordered, baselines = _in_order(drafts, planned, chosen)
    _check_together(ordered.values())
    digits = max(2, len(str(len(ordered) - 1)))
    ids = {key: f"{n:0{digits}}-{_slug(draft.layout)}" for n, (key, draft) in enumerate(ordered.items())}
    flats = {key: flatten(draft.config) | {"degree": draft.degree} for key, draft in ordered.items()}
    swept = _swept_keys(request, list(flats.values()))
    layouts = {draft.layout for draft in ordered.values()}
    options = [f"parallel.{name}" for name in OPTIONS if any(getattr(layout, name) for layout in layouts)]
    points = []
    for key, draft in ordered.items():
        reference = chosen.get(key)
        point = _point(ids[key], draft, {name: flats[key].get(name) for name in options + swept})
        baseline_id = ids[baselines[key]] if key in baselines else None
        reference_id = ids[reference.key] if reference else None
        lossy = references.lossy(draft, reference)
        points.append(replace(point, baseline=baseline_id, reference=reference_id, lossy=lossy))
    shown = [group for group in ("workload", "model") if len({point.labels[group] for point in points}) > 1]
    shown += [key for key in swept if key != "degree" and not key.startswith("parallel.")]
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    return Plan(points, shown, list(command), created, request.settings.isolate, str(Path.cwd()))


def _in_order(
    drafts: Mapping[str, Draft], planned: Container[str], references: Mapping[str, Draft]
) -> tuple[dict[str, Draft], dict[str, str]]:
    """Return all drafts in their running order, with the added ones, and the key of each one's baseline.

    A baseline goes just before the first point that needs it, so rows are checked as they arrive.
    """
    ordered: dict[str, Draft] = {}
    baselines: dict[str, str] = {}
    for key, draft in drafts.items():
        reference = references.get(key)
        if reference and reference.key not in planned:
            ordered.setdefault(reference.key, reference)
            baselines[reference.key] = reference.key
        if draft.baseline and draft.baseline.key in planned:
            baseline = draft.baseline.key
            ordered.setdefault(baseline, drafts.get(baseline, draft.baseline))
            baselines[key] = baselines[baseline] = baseline
        ordered.setdefault(key, draft)
    return ordered, baselines


def _check_translations(composer: Composer, drafts: Iterable[Draft], appending: bool) -> None:
    """Check the sizes that Hydra's submitit keys ask for, and record their translation for the plan."""
    translated = [
        (draft.translation, draft.config) for draft in drafts if draft.translation and not draft.skipped
    ]
    submitit_keys.require_matching_sizes(translated, appending)
    for translation, _ in translated:
        composer.translations |= dict.fromkeys(translation.lines)


def _check_together(drafts: Iterable[Draft]) -> None:
    """Let each workload refuse points that cannot be in one sweep."""
    configs = defaultdict(list)
    for draft in drafts:
        if not draft.skipped:
            configs[draft.spec].append(draft.config)
    for spec, of_workload in configs.items():
        spec.check_together(of_workload)


def _require_one_objective(drafts: Iterable[Draft]) -> None:
    """Raise `BadInput` if a workload has several objectives, because a plan stores only one for each."""
    objectives: dict[str, Objective | None] = {}
    for draft in drafts:
        if objectives.setdefault(draft.config.workload.name, draft.task.objective) != draft.task.objective:
            raise BadInput("workload.objective takes one value in a sweep")


def _swept_keys(request: Request, flats: list[dict[str, Any]]) -> list[str]:
    """Return the keys that were given several values, or that were set and differ between points."""
    axes: list[Axis] = []
    for grid in (*request.grids, request.reference):
        axes += [axis for axis in grid.values() if axis.key not in _LAYOUT_KEYS]
    listed = {axis.key for axis in axes if axis.size > 1}
    given = [_PACKAGES.get(axis.key, axis.key) for axis in axes if axis.key not in ("workload", "model")]
    given += [key for key in request.experiment_keys if key not in _LAYOUT_KEYS]

    leaves = dict.fromkeys(chain.from_iterable(flats))
    keys: dict[str, None] = {}
    for key in dict.fromkeys(given):  # a group, or a mapping given whole, stands for the keys under it
        keys |= dict.fromkeys(leaf for leaf in leaves if f"{leaf}.".startswith(f"{key}."))

    def differs(key: str) -> bool:
        return key != "degree" and len({repr(flat.get(key)) for flat in flats}) > 1

    return [key for key in keys if key in listed or differs(key)]


def _slug(layout: Layout) -> str:
    """Return the part of a point's id that names its layout, such as `ulysses2-ring2`."""
    names = [f"{axis}{degree}" for axis, degree in layout.degrees.items()] or ["single"]
    mode = {"full_sync": "sync", "no_sync": "nosync"}.get(layout.sync_mode or "")
    options = [
        mode,
        layout.num_patches and f"m{layout.num_patches}",
        layout.warmup_steps and f"w{layout.warmup_steps}",
        layout.vae and "vae",
        layout.shard_weights and "fsdp",
    ]
    return "-".join(names + [str(option) for option in options if option])


def _point(point_id: str, draft: Draft, swept: dict[str, Any]) -> Point:
    layout, task = draft.layout, draft.task
    exact = layout.exact_steps(task.steps) == task.steps
    labels: dict[str, Cell] = {
        "workload": draft.config.workload.name,
        "model": task.model,
        "parallel": layout.strategy,
        "n_gpus": draft.config.n_gpus,
        **{str(axis): getattr(layout, axis) for axis in AXES},
        **{key: as_cell(value) for key, value in swept.items()},
    }
    tolerances = {
        name: tolerance if exact or name in task.always_exact else None
        for name, tolerance in task.tolerances.items()
    }
    return Point(
        point_id,
        draft.config,
        labels,
        draft.skipped,
        added=draft.added,
        exact=exact,
        tolerances=tolerances,
        weights=task.weights,
        traits=draft.traits,
        tags=draft.tags,
    )
