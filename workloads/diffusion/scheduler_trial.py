"""Finds out what a scheduler does to a latent by running a few of its steps."""

import inspect
import json
from functools import cache

import diffusers
import torch
from torch import Tensor

from workloads.spec import Config

_STEPS = 3


@cache
def try_scheduler(config_json: str, steps: int) -> str | None:
    """Why this scheduler cannot step the patches of a latent apart, or None if it can."""
    config = json.loads(config_json)
    name = config["_class_name"]
    latent = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    try:
        whole = _denoise(config, steps, latent, seed=0)
        if not whole.allclose(_denoise(config, steps, latent, seed=1), equal_nan=True):
            return f"{name} draws noise for the whole latent at each step"
        patches = [_denoise(config, steps, tokens, seed=0) for tokens in latent.flatten(2).chunk(2, dim=1)]
    except Exception as error:  # it may still run on the whole latent, as the model's pipeline calls it
        return f"{name} could not be tried on patches ({type(error).__name__})"
    apart = torch.cat(patches, dim=1).view_as(whole)
    return (
        None if whole.allclose(apart, 1e-4, 1e-5, equal_nan=True) else f"{name} steps the latent as a whole"
    )


def _denoise(config: Config, steps: int, latent: Tensor, seed: int) -> Tensor:
    scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
    scheduler.set_timesteps(steps, **({"mu": 1.0} if config.get("use_dynamic_shifting") else {}))
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    extra = {"generator": torch.Generator().manual_seed(seed)} if takes_generator else {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for timestep in scheduler.timesteps[: min(steps, _STEPS)]:
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(latent, timestep)  # some require this call
            latent = scheduler.step(latent.sin(), timestep, latent, **extra, return_dict=False)[0]
    return latent
