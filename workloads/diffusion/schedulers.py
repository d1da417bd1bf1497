"""This module checks a scheduler's config before any job.

That needs torch, so shipped configs are trusted.
"""

import inspect
import json
from functools import cache
from typing import Any

from results.store.records import one_line
from workloads.config import ModelSpec
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.settings import did_you_mean, shipped_settings
from workloads.spec import BadInput, Config

# The shipped classes. They step each value by itself unless a setting says otherwise, as a test checks.
ELEMENTWISE = (
    "DDIMScheduler",
    "DPMSolverMultistepScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "UniPCMultistepScheduler",
)


def needs_whole_latent(scheduler: Config, steps: int = 4) -> str | None:
    """Return why stepping parts of the latent separately would change the result, or None if it would not."""
    name = scheduler["_class_name"]
    if scheduler.get("thresholding"):  # whether that shows depends on the values, so a trial could miss it
        return f"{name} thresholds the whole latent"
    noisy = scheduler.get("stochastic_sampling") or "sde" in str(scheduler.get("algorithm_type"))
    if name in ELEMENTWISE and not noisy:
        return None
    from workloads.diffusion.scheduler_trial import try_scheduler  # imports torch

    return try_scheduler(json.dumps(scheduler), steps)


def check(model: ModelSpec, given: Config) -> None:
    """Refuse a scheduler config that diffusers would refuse or ignore.

    `given` is the part of the model's scheduler config that no checkpoint supplied.
    """
    shipped = shipped_settings(model.adapter, "scheduler")
    changed = tuple(key for key, value in given.items() if (key, value) not in shipped)
    if changed or "_class_name" not in model.scheduler:
        _check(json.dumps(model.scheduler), changed)


def require_fit(config: DiffusionConfig, given: Config) -> None:
    """Refuse a scheduler that cannot take the steps that the model asks of it.

    `given` is as for `check`. A user's adapter is not tried, since planning imports no code of theirs.
    """
    model, shipped = config.model, shipped_settings(config.model.adapter, "scheduler")
    # A checkpoint's config spells out every default, so only its class and `use_*` switches are compared.
    relevant = [(key, value) for key, value in model.scheduler.items() if _changes_schedule(key, value)]
    if shipped and any(setting not in shipped for setting in (*relevant, *given.items())):
        from workloads.diffusion.scheduler_trial import why_not_drive  # imports torch

        if why := why_not_drive(config):
            name, usual = model.scheduler["_class_name"], dict(shipped)["_class_name"]
            hint = f"its usual scheduler is {usual}" if name != usual else "check the keys of model.scheduler"
            setting = "model.scheduler" if given else f"model.checkpoint={model.checkpoint}"
            raise BadInput(f"{setting}: {name} cannot drive {model.name} ({why}); {hint}")


def _changes_schedule(key: str, value: Any) -> bool:
    return key == "_class_name" or (key.startswith("use_") and bool(value))


@cache
def _check(config_json: str, changed: tuple[str, ...]) -> None:
    import diffusers

    config = json.loads(config_json)
    name = config.get("_class_name")
    classes = [known for known in dir(diffusers) if "Scheduler" in known and "Mixin" not in known]
    if name not in classes:
        hint = did_you_mean(str(name), classes)
        raise BadInput(f"model.scheduler._class_name={name} is not a scheduler of diffusers{hint}")

    kind = getattr(diffusers, name)
    arguments = list(inspect.signature(kind).parameters)
    try:
        kind(**{key: value for key, value in config.items() if key in arguments})
    except Exception as fault:  # whatever it is, every rank would meet it too
        raise BadInput(f"model.scheduler does not make a {name}: {one_line(str(fault), 200)}") from None
    for key in changed:
        if key not in ("_class_name", *arguments):  # diffusers would drop it
            raise BadInput(
                f"model.scheduler.{key} is not an argument of {name}{did_you_mean(key, arguments)}"
            )
