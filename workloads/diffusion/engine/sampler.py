"""This module runs the scheduler, which takes the latent from step to step."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from parallel.data import own_samples
from parallel.tokens import Tokens
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.loading.weights import build
from workloads.diffusion.schedulers import needs_whole_latent

# These never copy to the device or wait for it in `step`.
_CAPTURABLE = ("DPMSolverMultistepScheduler", "DDIMScheduler", "FlowMatchEulerDiscreteScheduler")


class Sampler:
    """A Sampler steps the latent, patch by patch.

    Each patch has a scheduler, because a multistep solver's history belongs to the tokens that it came from.
    """

    def __init__(self, model: Adapter, tokens: Tokens) -> None:
        config = model.config
        self.model, self.patches = model, tokens.patches
        self.whole_latent = bool(needs_whole_latent(config.model.scheduler, config.workload.steps))

        # Its tables stay on the CPU, where reading them does not stall the device.
        self._fresh = build(config.model.scheduler)
        self._fresh.set_timesteps(**model.schedule())
        if hasattr(self._fresh, "set_begin_index"):
            self._fresh.set_begin_index(0)
        self.times = self._fresh.timesteps
        self.timesteps: Tensor = self.times.to(model.device)
        self.capturable = type(self._fresh).__name__ in _CAPTURABLE and not self.whole_latent

        self._generator = torch.Generator().manual_seed(config.seed)
        noise = model.noise(self._generator, config.workload.batch_size)
        noise = own_samples(tokens.mesh.data, noise).to(model.device)
        self.noise = model.to_tokens(noise * getattr(self._fresh, "init_noise_sigma", 1))
        self._after_noise = self._generator.get_state()
        takes_generator = "generator" in inspect.signature(self._fresh.step).parameters
        self._extra = {"generator": self._generator} if takes_generator else {}

        self._schedulers: list[Any] = []
        self._latents: list[Tensor] = []

    def start(self) -> None:
        self._generator.set_state(self._after_noise)
        self._schedulers = [copy.deepcopy(self._fresh) for _ in self.patches]
        self._latents = list(self.noise.split([len(patch) for patch in self.patches], dim=1))

    def model_input(self, patch: int, step: int) -> Tensor:
        scheduler, latent = self._schedulers[patch], self._latents[patch]
        if hasattr(scheduler, "scale_model_input"):
            return scheduler.scale_model_input(latent, self.times[step])
        return latent

    def step(self, patch: int, step: int, prediction: Tensor) -> None:
        model, latent = self.model, self._latents[patch]
        if self.whole_latent:  # its noise must land where diffusers' would
            prediction, latent = model.to_latent(prediction), model.to_latent(latent)
        latent = model.step(self._schedulers[patch], prediction, self.times[step], latent, **self._extra)
        self._latents[patch] = model.to_tokens(latent) if self.whole_latent else latent

    def finish(self) -> Tensor:
        latent = self.model.to_latent(torch.cat(self._latents, dim=1))
        self._schedulers, self._latents = [], []
        return latent
