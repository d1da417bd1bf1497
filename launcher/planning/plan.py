"""The whole sweep, checked before anything starts: equal points merged, baselines and references added."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from launcher.config.compose import Composer
from launcher.config.grids import Request
from launcher.planning.drafts import Draft, drafts_of
from launcher.planning.references import References
from parallel.layout import AXES, OPTIONS, Layout
from results.keys import flatten
from results.store.records import Cell, Plan, Point
from results.store.traits import Objective
from workloads import placeholders
from workloads.spec import BadInput, allow_imports_from

# The layout's own columns say these.
_LAYOUT_KEYS = {"parallel", "parallel.preset", "n_gpus", *(f"parallel.{axis}" for axis in AXES)}
_PACKAGES = {"site": "launcher"}  # a group whose keys land under another name


def make_plan(composer: Composer, request: Request, command: Sequence[str] = ()) -> Plan:
    allow_imports_from(Path.cwd())
    for suspect in request.suspects():  # refused now, and not after thousands of sound points
        list(drafts_of(composer.point(suspect), request.settings))
    drafts: dict[str, Draft] = {}
    references = References(composer, request)
    for lines in request.points():
        for draft in drafts_of(composer.point(lines), request.settings):
            if drafts.setdefault(draft.key, draft) is draft and draft.baseline:
                references.note(draft, lines)
            if placeholders.PREFIX in json.dumps(draft.config, default=str):
                placeholders.require_only_in(draft.spec.KEYS_NAMING_POINT, draft.config)
        request.require_room_for(len(drafts))
    _require_one_objective(drafts.values())

    held = set(drafts)
    if request.settings.baseline:
        held |= {draft.baseline.key for draft in drafts.values() if draft.baseline}
    chosen = references.choose(held)
    ordered, baselines = _in_order(drafts, held, chosen)
    _check_together(ordered.values())
    digits = max(2, len(str(len(ordered) - 1)))
    ids = {key: f"{n:0{digits}}-{_slug(draft.layout)}" for n, (key, draft) in enumerate(ordered.items())}
    flats = {key: flatten(draft.config) | {"degree": draft.degree} for key, draft in ordered.items()}
    swept = _swept_keys(request, list(flats.values()))
    options = [
        f"parallel.{option}" for option in OPTIONS if any(getattr(d.layout, option) for d in ordered.values())
    ]
    points = [
        _point(
            ids[key],
            draft,
            {name: flats[key].get(name) for name in options + swept},
            baseline=ids.get(baselines.get(key, "")),
            reference=ids[chosen[key].key] if key in chosen else None,
            lossy=references.lossy(draft, chosen.get(key)),
        )
        for key, draft in ordered.items()
    ]
    shown = [group for group in ("workload", "model") if len({point.labels[group] for point in points}) > 1]
    shown += [key for key in swept if key != "degree" and not key.startswith("parallel.")]
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    return Plan(points, shown, list(command), created, request.settings.isolate, str(Path.cwd()))


def _in_order(
    drafts: Mapping[str, Draft], held: Container[str], references: Mapping[str, Draft]
) -> tuple[dict[str, Draft], dict[str, str]]:
    """The drafts with those that are added, and each one's baseline, by their keys.

    A baseline goes just before the first point that needs it, so rows are checked as they arrive.
    """
    ordered: dict[str, Draft] = {}
    baselines: dict[str, str] = {}
    for key, draft in drafts.items():
        if (reference := references.get(key)) and reference.key not in held:
            ordered.setdefault(reference.key, reference)
            baselines[reference.key] = reference.key
        if draft.baseline and draft.baseline.key in held:
            baseline = draft.baseline.key
            ordered.setdefault(baseline, drafts.get(baseline, draft.baseline))
            baselines[key] = baselines[baseline] = baseline
        ordered.setdefault(key, draft)
    return ordered, baselines


def _check_together(drafts: Iterable[Draft]) -> None:
    configs = defaultdict(list)
    for draft in drafts:
        if not draft.skipped:
            configs[draft.spec].append(draft.config)
    for spec, of_workload in configs.items():
        spec.check_together(of_workload)


def _require_one_objective(drafts: Iterable[Draft]) -> None:
    """A plan stores one set of traits for each workload."""
    objectives: dict[str, Objective | None] = {}
    for draft in drafts:
        if objectives.setdefault(draft.config.workload.name, draft.work.objective) != draft.work.objective:
            raise BadInput("workload.objective takes one value in a sweep")


def _swept_keys(request: Request, flats: list[dict[str, Any]]) -> list[str]:
    """Keys that were given several values, or that were set and differ between points."""
    axes = [
        axis
        for grid in (*request.grids, request.reference)
        for axis in grid.values()
        if axis.key not in _LAYOUT_KEYS
    ]
    listed = {axis.key for axis in axes if axis.size > 1}
    leaves = dict.fromkeys(key for flat in flats for key in flat)
    # A group, or a dict given whole, stands for the keys under it.
    given = dict.fromkeys(_PACKAGES.get(a.key, a.key) for a in axes if a.key not in ("workload", "model"))
    keys = dict.fromkeys(leaf for key in given for leaf in leaves if f"{leaf}.".startswith(f"{key}."))
    differ = {key for key in keys if key != "degree" and len({repr(flat.get(key)) for flat in flats}) > 1}
    return [key for key in keys if key in listed or key in differ]


def _slug(layout: Layout) -> str:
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


def _point(
    point_id: str,
    draft: Draft,
    swept: dict[str, Any],
    baseline: str | None,
    reference: str | None,
    lossy: list[str],
) -> Point:
    layout, work = draft.layout, draft.work
    exact = layout.exact_steps(work.steps) == work.steps
    labels: dict[str, Cell] = {
        "workload": draft.config.workload.name,
        "model": work.model,
        "parallel": layout.strategy,
        "n_gpus": draft.config.n_gpus,
        **{str(axis): getattr(layout, axis) for axis in AXES},
        **{key: json.dumps(value) if isinstance(value, list) else value for key, value in swept.items()},
    }
    tolerances = {
        name: tolerance if exact or name in work.always_exact else None
        for name, tolerance in work.tolerances.items()
    }
    return Point(
        point_id,
        draft.config,
        labels,
        draft.skipped,
        baseline,
        draft.added,
        exact,
        tolerances,
        work.weights,
        draft.traits,
        reference,
        lossy,
    )
