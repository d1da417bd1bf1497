"""Fills in what earlier releases did not store. It describes them, so it never follows the code."""

from dataclasses import replace
from functools import cache

from results.store.traits import Key, Kind, Match, Rate, Traits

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
# What earlier releases did, of the work's keys that came later and are not null by default.
IMPLIED = {"workload.negative_prompt": "", "model.lora_scale": 1.0}
# And of the methods that came later, as text. A cache's other keys are null.
METHODS_OFF = {
    "quantize": "none",
    "cache.name": "none",
    "parallel.shard_weights": "false",
    "parallel.vae": "false",
}


@cache
def traits_by_name(workload: str, launcher: str) -> Traits:
    """The traits of a point whose plan has none, as its release knew them by these two names."""
    traits = _WORKLOADS.get(workload, Traits())
    keys = _KEYS | traits.keys
    if launcher != "forecast":
        return replace(traits, keys=keys)
    keys["launcher"] = Key(Kind.PLACE, affects_forecast=False)
    return replace(traits, keys=keys, measured=False, program="workloads.forecast.point.forecast_point")
