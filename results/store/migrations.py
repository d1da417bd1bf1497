"""This module upgrades a stored plan as it is loaded, so that no other module knows the old formats.

The tables here describe earlier releases, so they never follow a change of a default. A new config key needs
no line here if its declared default does what was done before the key existed; see `alignment`. Otherwise,
add the value that does to `_ADDED`.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any

from results.keys import flatten
from results.store.identity import task_key
from results.store.records import Plan, Point, RankRecord
from results.store.references import plainness
from results.store.secrets import Secrets
from results.store.traits import Key, Kind, Match, Rate, Traits

# The keys that came after the first release, by their section and, where that matters, its `name`.
_ADDED: dict[tuple[str, str | None], dict[str, Any]] = {
    ("", None): {
        "quantize": "none",
        "cache": {"name": "none", "interval": None, "order": None, "threshold": None, "warmup_steps": None},
    },
    ("parallel", None): {"vae": False, "shard_weights": False},
    ("model", None): {
        "trained": False,
        "geometry": None,
        "transformer_from": None,
        "lora": None,
        "lora_scale": None,
        "lora_2": None,
        "lora_scale_2": None,
        "pipeline": None,
        "unguided_up_to": 1.0,
        "guidance_2": None,
        "facts": None,
    },
    ("workload", "diffusion"): {
        "attention": "auto",
        "guidance_2": None,
        "prompts": None,
        "prompt_field": None,
        "prompt_range": None,
        "prompt_list": None,
        "negative_prompt": "",
        "vae_tile": None,
    },
    ("workload", "probe"): {"for_forecast": False},
    ("workload", "script"): {
        "module": None,
        "command": [],
        "per_rank": True,
        "implied_axes": None,
        "units": None,
        "metrics": None,
        "reduce": "last",
        "skip_steps": 1,
        "objective": None,
        "tolerance": None,
        "background_timeout": 30.0,
    },
    ("launcher", "local"): {"python": None, "wrapper": [], "side_by_side": False},
    ("launcher", "slurm"): {"wrapper": [], "whole_nodes": False},
}
# The kinds that were declared after the first release: for every workload (None), and for one.
_INCIDENTAL = Key(Kind.WORK, Match.NEVER)
_ADDED_KINDS: dict[str | None, dict[str, Key]] = {
    None: {
        **dict.fromkeys(
            ("cache", "quantize", "parallel.sync_mode", "parallel.num_patches", "parallel.warmup_steps"),
            Key(Kind.LOSSY, Match.ALWAYS),
        ),
        "parallel.vae": Key(Kind.METHOD, affects_forecast=False, plain=(False,)),
        "parallel.shard_weights": Key(Kind.METHOD, plain=(False,)),
        **{
            f"model.{name}": Key(Kind.WORK)
            for name in ("transformer_from", "lora", "lora_scale", "lora_2", "lora_scale_2", "pipeline")
        },
    },
    "diffusion": {
        **{
            f"workload.{name}": _INCIDENTAL
            for name in ("prompts", "prompt_field", "prompt_range", "vae_tile")
        },
        "workload.prompt_list": Key(Kind.WORK, Match.ALWAYS, column=False),
    },
    "script": {
        "workload.metrics": _INCIDENTAL,
        **{
            f"workload.{name}": Key(Kind.TIMING, Match.NEVER, affects_forecast=False)
            for name in ("implied_axes", "objective", "tolerance", "background_timeout")
        },
    },
}

# The first release stored no traits. These are the ones that it had in its code.
_TIMING = Key(Kind.TIMING, affects_forecast=False)
_KEYS = {
    **dict.fromkeys(("workload", "model.name", "model.transformer", "dtype"), Key(Kind.WORK, Match.ALWAYS)),
    **{
        f"workload.{name}": Key(Kind.WORK, Match.NEVER, per_job=name == "target")
        for name in ("target", "decode", "revision", "path", "directory")
    },
    **dict.fromkeys(("parallel", "n_gpus"), Key(Kind.METHOD, Match.ALWAYS)),
    **dict.fromkeys(("compile", "cuda_graph"), Key(Kind.METHOD, plain=(False, None))),
    **dict.fromkeys(("warmup_runs", "repeats"), replace(_TIMING, checked_apart=True)),
    "timeout": _TIMING,
    "profile": replace(_TIMING, plain=(False,)),
    "device": Key(Kind.PLACE, per_job=True, checked_apart=True),
    "threads": Key(Kind.PLACE, per_job=True),
    "launcher": Key(Kind.PLACE, per_job=True, affects_forecast=False),
    "env": Key(Kind.METHOD, per_job=True, affects_forecast=False, plain=(None,)),
    "model": Key(Kind.WORK, column=False),
    **{f"model.{name}": Key(Kind.WORK) for name in ("checkpoint", "revision", "trained", "scheduler")},
    "seed": Key(Kind.WORK, affects_forecast=False),
}
_BACKENDS = ("auto", "math", "flash", "efficient", "cudnn", "flex")
_WORKLOADS = {
    "diffusion": Traits(
        {
            "workload.attention": Key(Kind.METHOD, Match.ALWAYS, affects_forecast=False, plain=("auto",)),
            **dict.fromkeys(("warmup_runs", "repeats"), _TIMING),
        },
        columns_shown=0,
    ),
    "attention": Traits(
        {"workload.backend": Key(Kind.METHOD, Match.ALWAYS, plain=_BACKENDS, checked_apart=True)},
        rate=Rate("tflops", "TFLOP/s", "TFLOP/s"),
        columns_shown=0,
    ),
    "audio_train": Traits(rate=Rate("samples_per_s", "samples/s", "Samples per second"), columns_shown=0),
    "generate": Traits(rate=Rate("tokens_per_s", "tokens/s", "Tokens per second"), columns_shown=0),
    "probe": Traits(ranked=False, checks_table="probe"),
}


def with_traits(points: Sequence[Point], stored: Mapping[str, Traits]) -> list[Point]:
    """Return the points with the traits that the plan stores for their workloads, brought up to date."""

    @cache
    def traits_of(workload: str, launcher: str) -> Traits:
        traits = stored.get(workload) or _first_traits(workload, launcher)
        added = _ADDED_KINDS[None] | _ADDED_KINDS.get(workload, {})
        return replace(traits, keys=added | traits.keys)

    upgraded_points = []
    for point in points:
        traits = traits_of(str(point.labels.get("workload")), _name(point.config.get("launcher")))
        upgraded_points.append(replace(point, traits=traits))
    return upgraded_points


def upgraded(plan: Plan, stored: Mapping[str, Any], secrets: Secrets) -> Plan:
    """Return a valid plan as this release would have written it. `stored` is its JSON."""
    for point in plan.points:
        _add_keys(point.config)
        _replace_classes(point.config)
    if "reference" not in stored["points"][0]:
        plan = replace(plan, points=_with_references(plan.points))
    # The first release stored secrets as they were. They stay in that file, but not in memory.
    return secrets.hide_in_plan(plan) if plan.secrets is None else plan


def upgrade_record(record: RankRecord, point: Point) -> None:
    """Give a forecast's record its headroom, which the first release kept only in the config."""
    if point.forecast and record.columns and "forecast_headroom_bytes" not in record.columns:
        headroom_gib = point.config["launcher"].get("headroom_gib")
        if headroom_gib is not None:
            record.columns["forecast_headroom_bytes"] = int(headroom_gib * 2**30)


def _add_keys(config: dict[str, Any]) -> None:
    for (section, name), added in _ADDED.items():
        values = config.get(section) if section else config
        if not isinstance(values, dict) or "_spec_" in values:  # a user's spec declares other keys
            continue
        if section == "model" and _name(config.get("workload")) == "pipeline":  # it has only a location
            continue
        if name in (None, values.get("name")) and not added.keys() <= values.keys():
            values |= {key: copy(value) for key, value in added.items() if key not in values}


def _replace_classes(config: dict[str, Any]) -> None:
    """Drop the paths of `Geometry` subclasses that no longer exist. The models' YAML now has those facts."""
    model = config.get("model")
    if isinstance(model, dict) and str(model.get("geometry")).startswith("workloads.diffusion.geometry."):
        model["geometry"] = None


def _with_references(points: Sequence[Point]) -> list[Point]:
    """Give each point the plainest baseline of its task as its reference."""
    baselines = [(flatten(point.config), point) for point in points if point.baseline == point.id]
    baselines.sort(key=lambda entry: plainness(entry[0], entry[1].traits.keys))
    plainest: dict[str, str] = {}
    references = {}
    for config, baseline in baselines:
        references[baseline.id] = plainest.setdefault(task_key(config, baseline.traits.keys), baseline.id)
    return [replace(point, reference=references.get(point.baseline or "")) for point in points]


def _name(section: Any) -> str:
    return str(section.get("name")) if isinstance(section, dict) else ""


def _first_traits(workload: str, launcher: str) -> Traits:
    traits = _WORKLOADS.get(workload, Traits())
    keys = _KEYS | traits.keys
    if launcher != "forecast":
        return replace(traits, keys=keys)
    keys["launcher"] = Key(Kind.PLACE, affects_forecast=False)
    return replace(traits, keys=keys, measured=False, program="workloads.forecast.point.forecast_point")
