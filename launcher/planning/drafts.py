"""Points in the making: a composed config, resolved and checked for each layout that it asks for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from launcher.config import schema
from launcher.config.compose import Composed
from launcher.config.limits import SizeLimits, require_within
from launcher.config.schema import LayoutRequest
from launcher.planning import layouts
from parallel.layout import Layout
from results.store.identity import point_key
from results.store.traits import Objective, Traits
from workloads import lossy
from workloads.config import PointConfig
from workloads.registry import spec_of
from workloads.spec import Config, Task, WorkloadSpec


@dataclass(frozen=True)
class Draft:
    config: PointConfig[Any]
    layout: Layout
    work: Task
    skipped: str | None = None
    degree: int = 1
    added: bool = False
    alone: PointConfig[Any] | None = None  # the same keys, resolved for one rank

    @property
    def spec(self) -> type[WorkloadSpec]:
        return spec_of(self.config)

    @property
    def traits(self) -> Traits:
        return _traits(self.spec, self.config.launcher.name, self.work.objective)

    @cached_property
    def key(self) -> str:
        return point_key({"config": self.config, "skipped": self.skipped})

    @cached_property
    def baseline(self) -> "Draft | None":
        return self.on_one_rank() if self.spec.SPLITS_WORK and not self.skipped else None

    def on_one_rank(self) -> "Draft":
        """The same work, even if a key grows with the ranks, as in `workload.batch_size=${n_gpus}`."""
        config = self.alone if self.alone and self.spec.KEYS_NAME_LAYOUT else self.config
        layout = Layout(vae=self.layout.vae)  # so that it decodes in the same tiles
        return Draft(config | self.spec.BASELINE | _layout_keys(layout), layout, self.work, added=True)


def drafts_of(composed: Composed, sizes: SizeLimits) -> Iterator[Draft]:
    """The points of one composed config: one, or many under `parallel=all`."""
    asked = _asked_layout_keys(composed)
    # Which layouts can run depends on the work, and the work may refer to the layout: start from one rank.
    one_rank = _settle(composed, Layout(vae=asked.parallel.vae), 1, asked, sizes)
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
            skipped = layouts.why_not_for_program(layout, draft.work.program, interpolations, preset)
        yield replace(draft, skipped=skipped, degree=degree, alone=one_rank.config)


def recast(draft: Draft, composed: Composed, sizes: SizeLimits) -> Draft:
    """The baseline that a draft would have, had it been composed so."""
    asked = _asked_layout_keys(composed)
    alone = _settle(composed, Layout(vae=asked.parallel.vae), 1, asked, sizes)
    if draft.on_one_rank().config != draft.alone:  # a key grows with the ranks
        alone = replace(_settle(composed, draft.layout, draft.degree, asked, sizes), alone=alone.config)
    return replace(alone.on_one_rank(), skipped=alone.work.skipped)


def _asked_layout_keys(composed: Composed) -> LayoutRequest:
    asked = LayoutRequest.of(composed.resolve({}, only=list(LayoutRequest.FIELDS)))
    schema.validate_layout(asked)
    return asked


def _settle(
    composed: Composed, layout: Layout, degree: int, asked: LayoutRequest, sizes: SizeLimits
) -> Draft:
    """Resolve the config with the layout written into it, so that `${parallel.ring}` is what will run."""
    changes = {"degree": degree, "n_gpus": layout.world_size}
    for name, value in vars(layout).items():
        if not isinstance(value, bool):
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
    work = lossy.task_under(work, config, spec)
    if config.quality and not work.decodes:
        work = replace(work, skipped="quality compares pictures, and this point decodes none")
    config.parallel.vae = layout.vae and work.decodes
    return Draft(config, replace(layout, vae=config.parallel.vae), work)


def _layout_keys(layout: Layout) -> Config:
    return {"n_gpus": layout.world_size, "parallel": dict(vars(layout))}


@cache
def _traits(spec: type[WorkloadSpec], launcher: str, objective: Objective | None) -> Traits:
    return replace(spec.traits(schema.LAUNCHERS[launcher]), objective=objective)
