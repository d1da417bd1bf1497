"""The whole sweep, checked before anything starts: equal points merged, baselines added."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from launcher.config import schema
from launcher.config.compose import Composed, Composer
from launcher.config.grids import Request
from launcher.config.limits import SizeLimits, require_within
from launcher.config.schema import LayoutRequest
from launcher.planning import layouts, reach
from parallel.layout import AXES, OPTIONS, Layout
from results.keys import flatten
from results.store.records import Cell, Plan, Point
from results.store.traits import Objective, Traits
from workloads import placeholders
from workloads.config import PointConfig
from workloads.registry import spec_of
from workloads.spec import BadInput, Config, Work, WorkloadSpec, allow_imports_from

# The layout's own columns say these.
_LAYOUT_KEYS = {"parallel", "parallel.preset", "n_gpus", *(f"parallel.{axis}" for axis in AXES)}
_PACKAGES = {"site": "launcher"}  # a group whose keys land under another name


@dataclass(frozen=True)
class _Draft:
    config: PointConfig[Any]
    layout: Layout
    work: Work
    skipped: str | None = None
    degree: int = 1
    added: bool = False
    alone: PointConfig[Any] | None = None  # the same keys, resolved for one rank

    @property
    def spec(self) -> type[WorkloadSpec]:
        return spec_of(self.config)

    @cached_property
    def key(self) -> str:
        return json.dumps([self.config, self.skipped], sort_keys=True, default=str)

    def on_one_rank(self) -> "_Draft":
        """The same work, even if a key grows with the ranks, as in `workload.batch_size=${n_gpus}`."""
        config = self.alone if self.alone and self.spec.KEYS_NAME_LAYOUT else self.config
        return _Draft(config | _layout_keys(Layout()), Layout(), self.work, added=True)


def make_plan(composer: Composer, request: Request, command: Sequence[str] = ()) -> Plan:
    allow_imports_from(Path.cwd())
    for suspect in request.suspects():  # refused now, and not after thousands of sound points
        list(_drafts(composer.point(suspect), request.settings))
    drafts: dict[str, _Draft] = {}
    for lines in request.points():
        for draft in _drafts(composer.point(lines), request.settings):
            drafts.setdefault(draft.key, draft)
            if placeholders.PREFIX in draft.key:
                placeholders.require_only_in(draft.spec.KEYS_NAMING_POINT, draft.config)
        request.require_room_for(len(drafts))
    _require_one_objective(drafts.values())

    # A baseline goes just before the first point that needs it, so rows are checked as they arrive.
    ordered: dict[str, _Draft] = {}
    baselines: dict[str, str] = {}
    for key, draft in drafts.items():
        if not draft.skipped and draft.spec.SPLITS_WORK:
            baseline = draft.on_one_rank()
            baseline_key = baseline.key
            if baseline_key in drafts or request.settings.baseline:
                ordered.setdefault(baseline_key, drafts.get(baseline_key, baseline))
                baselines[key] = baselines[baseline_key] = baseline_key
        ordered.setdefault(key, draft)

    digits = max(2, len(str(len(ordered) - 1)))
    ids = {key: f"{n:0{digits}}-{_slug(draft.layout)}" for n, (key, draft) in enumerate(ordered.items())}
    flats = {key: flatten(draft.config) | {"degree": draft.degree} for key, draft in ordered.items()}
    swept = _swept_keys(request, list(flats.values()))
    options = [
        f"parallel.{option}" for option in OPTIONS if any(getattr(d.layout, option) for d in ordered.values())
    ]
    points = [
        _point(
            ids[key], draft, ids.get(baselines.get(key, "")), {k: flats[key].get(k) for k in options + swept}
        )
        for key, draft in ordered.items()
    ]
    shown = [group for group in ("workload", "model") if len({point.labels[group] for point in points}) > 1]
    shown += [key for key in swept if key != "degree" and not key.startswith("parallel.")]
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    return Plan(points, shown, list(command), created, request.settings.isolate, str(Path.cwd()))


def _require_one_objective(drafts: Iterable[_Draft]) -> None:
    """A plan stores one set of traits for each workload."""
    objectives: dict[str, Objective | None] = {}
    for draft in drafts:
        if objectives.setdefault(draft.config.workload.name, draft.work.objective) != draft.work.objective:
            raise BadInput("workload.objective takes one value in a sweep")


def _drafts(composed: Composed, sizes: SizeLimits) -> Iterator[_Draft]:
    """The points of one composed config: one, or many under `parallel=all`."""
    asked = _asked_layout_keys(composed)
    # Which layouts can run depends on the work, and the work may refer to the layout: start from one rank.
    one_rank = _settle(composed, Layout(), 1, asked, sizes)
    preset, limits = asked.parallel.preset, one_rank.work.limits
    if preset == "all" and 1 < (size := asked.n_gpus or asked.degree or 1) <= schema.MAX_RANKS:
        limits = _settle(
            composed, Layout(data=size), size, asked, sizes
        ).work.limits  # as `${n_gpus}` makes them
    for named, skipped in layouts.asked_for(asked, limits):
        layout = named.canonical()
        degree = asked.degree or (layout.world_size if preset == "all" else getattr(layout, preset))
        if not (skipped or one_rank.spec.SPLITS_WORK):
            layout = named = Layout(data=layout.world_size)
        draft = _settle(composed, layout, degree, asked, sizes) if layout.degrees else one_rank
        if skipped == layouts.refusal(named, limits):
            skipped = layouts.refusal(named, draft.work.limits)
        if skipped and asked.n_gpus:
            draft = replace(draft, config=draft.config | {"n_gpus": asked.n_gpus})
        launcher = schema.LAUNCHERS[draft.config.launcher.name]
        skipped = draft.work.skipped or skipped or launcher.why_not(draft.config, draft.spec)
        if draft.work.program and not skipped:
            interpolations = composed.template.interpolations_in("workload", "env")
            skipped = reach.why_not(layout, draft.work.program, interpolations, preset)
        yield replace(draft, skipped=skipped, degree=degree, alone=one_rank.config)


def _asked_layout_keys(composed: Composed) -> LayoutRequest:
    asked = LayoutRequest.of(composed.resolve({}, only=list(LayoutRequest.FIELDS)))
    schema.validate_layout(asked)
    return asked


def _settle(
    composed: Composed, layout: Layout, degree: int, asked: LayoutRequest, sizes: SizeLimits
) -> _Draft:
    """Resolve the config with the layout written into it, so that `${parallel.ring}` is what will run."""
    changes = {"degree": degree, "n_gpus": layout.world_size}
    for name, value in vars(layout).items():
        changes[f"parallel.{name}"] = value or asked.parallel[name] or 1  # no pipeline is one patch
    values = composed.resolve(changes) | _layout_keys(layout)
    for key in ("degree", *schema.SWEEP_KEYS, *schema.PointNames.FIELDS):
        del values[key]
    spec = spec_of(values)
    config = spec.typed(values)
    schema.validate(config)
    require_within(sizes, config, spec)  # describing may try a scheduler for that many steps
    work = spec.describe(config)
    require_within(sizes, config, spec)  # with the model's defaults filled in
    return _Draft(config, layout, work)


def _layout_keys(layout: Layout) -> Config:
    return {"n_gpus": layout.world_size, "parallel": dict(vars(layout))}


@cache
def _traits(spec: type[WorkloadSpec], launcher: str, objective: Objective | None) -> Traits:
    return replace(spec.traits(schema.LAUNCHERS[launcher]), objective=objective)


def _swept_keys(request: Request, flats: list[dict[str, Any]]) -> list[str]:
    """Keys that were given several values, or that were set and differ between points."""
    axes = [axis for grid in request.grids for axis in grid.values() if axis.key not in _LAYOUT_KEYS]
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
    ]
    return "-".join(names + [str(option) for option in options if option])


def _point(point_id: str, draft: _Draft, baseline: str | None, swept: dict[str, Any]) -> Point:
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
    traits = _traits(draft.spec, draft.config.launcher.name, work.objective)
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
        traits,
    )
