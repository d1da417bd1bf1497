"""This module finds out what a scheduler does to a latent, by running a few of its steps."""

import inspect
import json
from functools import cache

import diffusers
import torch
from torch import Tensor

from results.store.records import one_line
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import Config, locate

_STEPS = 3


@cache
def try_scheduler(config_json: str, steps: int) -> str | None:
    """Return why this scheduler cannot step the patches of a latent separately, or None if it can."""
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
    if not whole.allclose(apart, 1e-4, 1e-5, equal_nan=True):
        return f"{name} steps the latent as a whole"
    return None


def why_not_drive(config: DiffusionConfig) -> str | None:
    """Return the error that the point's scheduler raises on the schedule that its model asks for, if any."""
    schedule = locate(config.model.adapter).without_net(config).schedule()
    latent = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    try:
        _step(config.model.scheduler, schedule, latent, seed=0)
    except Exception as error:  # whatever it is, every rank would meet it too
        return one_line(f"{type(error).__name__}: {error}", 200)
    return None


def _denoise(config: Config, steps: int, latent: Tensor, seed: int) -> Tensor:
    shift = {"mu": 1.0} if config.get("use_dynamic_shifting") else {}
    return _step(config, {"num_inference_steps": steps, **shift}, latent, seed)


def _step(config: Config, schedule: Config, latent: Tensor, seed: int) -> Tensor:
    """Take the first few steps of a schedule, which is given as the arguments of `set_timesteps`."""
    scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
    scheduler.set_timesteps(**schedule)
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    extra = {"generator": torch.Generator().manual_seed(seed)} if takes_generator else {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for timestep in scheduler.timesteps[: min(schedule["num_inference_steps"], _STEPS)]:
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(latent, timestep)  # some require this call
            latent = scheduler.step(latent.sin(), timestep, latent, **extra, return_dict=False)[0]
    return latent
