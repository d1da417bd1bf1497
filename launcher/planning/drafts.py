"""This module resolves and checks a composed config for each layout that it asks for."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from launcher.config import schema, submitit_keys
from launcher.config.compose import Composed
from launcher.config.limits import SizeLimits, require_within
from launcher.config.schema import LayoutRequest
from launcher.planning import layouts
from parallel.layout import Layout
from results.store.identity import point_key
from results.store.traits import Objective, Traits
from workloads import lossy, placeholders
from workloads.config import PointConfig
from workloads.offloading import keys as offload_keys
from workloads.registry import spec_of
from workloads.spec import Config, Task, WorkloadSpec

_KEYS_THAT_RANKS_DO_NOT_GET = ("degree", "hydra", *schema.SWEEP_KEYS, *schema.PointNames.FIELDS)


@dataclass(frozen=True)
class Draft:
    """A Draft is a point that has been resolved and checked, but has no id or baseline in a plan yet."""

    config: PointConfig[Any]
    layout: Layout
    task: Task
    tags: dict[str, str] = field(default_factory=dict)
    translation: submitit_keys.Translation | None = None
    skipped: str | None = None
    degree: int = 1
    added: bool = False
    one_rank: "Draft | None" = None  # the same overrides, resolved for one rank

    @property
    def spec(self) -> type[WorkloadSpec]:
        return spec_of(self.config)

    @property
    def traits(self) -> Traits:
        return _traits(self.spec, self.config.launcher.name, self.task.objective)

    @cached_property
    def key(self) -> str:
        return point_key({"config": self.config, "skipped": self.skipped})

    @cached_property
    def baseline(self) -> "Draft | None":
        if self.skipped or not self.spec.SPLITS_WORK:
            return None
        baseline = self.as_baseline()
        # Most layouts of a task have an equal baseline. Sharing it saves computing its key for each.
        shared = self.one_rank and self.one_rank.baseline
        return shared if shared == baseline else baseline

    def as_baseline(self) -> "Draft":
        """Return the one-rank draft of the same task, even if a key of the task grows with `${n_gpus}`."""
        one_rank = self.one_rank or self
        config = one_rank.config if self.spec.KEYS_NAME_LAYOUT else self.config
        layout = Layout(vae=self.layout.vae)  # so that it decodes in the same tiles
        changes = self.spec.BASELINE | _layout_keys(layout) | {"launcher": one_rank.config.launcher}
        return Draft(config | changes, layout, self.task, self.tags, added=True)


class Drafter:
    """A Drafter makes the drafts of one sweep."""

    def __init__(self, limits: SizeLimits) -> None:
        self._limits = limits
        self._one_rank_drafts: dict[bytes, Draft] = {}  # all layouts of a task start from the same one

    def drafts(self, composed: Composed) -> Iterator[Draft]:
        """Yield the points of one composed config. There are several only under `parallel=all`."""
        asked = _layout_request(composed)
        # The task limits the layouts, but may itself refer to the layout. So start from one rank.
        one_rank = self._draft(composed, Layout(vae=asked.parallel.vae), 1, asked)
        program = one_rank.task.program
        interpolations = composed.template.interpolations_in("workload", "env") if program else []
        preset = asked.parallel.preset or layouts.default_preset(asked, program, interpolations)
        asked.parallel.preset = preset

        limits = one_rank.task.limits
        ranks = asked.n_gpus or asked.degree or 1
        if preset == "all" and 1 < ranks <= schema.MAX_RANKS:
            limits = self._draft(composed, Layout(data=ranks), ranks, asked).task.limits  # for `${n_gpus}`

        for named, skipped in layouts.asked_for(asked, limits):
            layout = named.canonical()
            degree = asked.degree or (layout.world_size if preset == "all" else getattr(layout, preset))
            if not (skipped or one_rank.spec.SPLITS_WORK):
                layout = named = Layout(data=layout.world_size)
            draft = self._draft(composed, layout, degree, asked) if layout.degrees else one_rank
            if draft.task.limits != limits and skipped == layouts.refusal(named, limits):
                skipped = layouts.refusal(named, draft.task.limits)
            if skipped and asked.n_gpus:
                draft = replace(draft, config=draft.config | {"n_gpus": asked.n_gpus})
            launcher = schema.LAUNCHERS[draft.config.launcher.name]
            skipped = draft.task.skipped or skipped or launcher.why_not(draft.config, draft.spec)
            if draft.task.program and not skipped:
                skipped = layouts.why_not_for_program(layout, draft.task.program, interpolations, preset)
            yield replace(draft, skipped=skipped, degree=degree, one_rank=one_rank)

    def baseline_under(self, draft: Draft, composed: Composed) -> Draft:
        """Return the baseline that a draft would have if its config were `composed`."""
        asked = _layout_request(composed)
        source = one_rank = self._draft(composed, Layout(vae=asked.parallel.vae), 1, asked)
        grows_with_ranks = draft.one_rank and draft.as_baseline().config != draft.one_rank.config
        if grows_with_ranks:
            source = replace(self._draft(composed, draft.layout, draft.degree, asked), one_rank=one_rank)
        return replace(source.as_baseline(), skipped=source.task.skipped)

    def _draft(self, composed: Composed, layout: Layout, degree: int, asked: LayoutRequest) -> Draft:
        """Resolve the config with the layout written into it, so that `${parallel.ring}` is what will run."""
        values = composed.resolve(layout_overrides(layout, degree, asked)) | _layout_keys(layout)
        translation = submitit_keys.translate(values, composed.template.typed_keys)
        tags = values["tags"]
        for key in _KEYS_THAT_RANKS_DO_NOT_GET:
            del values[key]
        if composed.template.may_name_point:
            placeholders.require_only_in(spec_of(values).KEYS_NAMING_POINT, values)

        cache_key = b"" if layout.degrees else pickle.dumps((values, tags, translation))
        if cache_key in self._one_rank_drafts:
            return self._one_rank_drafts[cache_key]
        config, task = self._checked(values)
        config.parallel.vae = layout.vae and task.decodes
        draft = Draft(config, replace(layout, vae=config.parallel.vae), task, tags, translation)
        if cache_key:
            self._one_rank_drafts[cache_key] = draft
        return draft

    def _checked(self, values: Config) -> tuple[PointConfig[Any], Task]:
        """Check a resolved config. Return it with its defaults filled in, and the task that it describes."""
        spec = spec_of(values)
        config = spec.typed(values)
        schema.validate(config)
        require_within(self._limits, config, spec)  # `describe` may try a scheduler for that many steps
        task = spec.describe(config)
        require_within(self._limits, config, spec)  # now with the model's defaults filled in
        task = lossy.task_under(task, config, spec)
        task = offload_keys.task_under(task, config, spec)
        if config.quality and not task.decodes:
            task = replace(task, skipped="quality compares pictures, and this point decodes none")
        return config, task


def layout_overrides(layout: Layout, degree: int, asked: LayoutRequest) -> Config:
    """Return the values that interpolations such as `${n_gpus}` must see under this layout."""
    changes: Config = {"degree": degree, "n_gpus": layout.world_size}
    changes["parallel.preset"] = asked.parallel.preset or layouts.USUAL_PRESET
    for name, value in vars(layout).items():
        if not isinstance(value, bool):
            changes[f"parallel.{name}"] = value or asked.parallel[name] or 1  # no pipeline is one patch
    return changes


def _layout_request(composed: Composed) -> LayoutRequest:
    asked = LayoutRequest.of(composed.resolve({}, only=list(LayoutRequest.FIELDS)))
    schema.validate_layout(asked)
    return asked


def _layout_keys(layout: Layout) -> Config:
    return {"n_gpus": layout.world_size, "parallel": dict(vars(layout))}


@cache
def _traits(spec: type[WorkloadSpec], launcher: str, objective: Objective | None) -> Traits:
    return replace(spec.traits(schema.LAUNCHERS[launcher]), objective=objective)
