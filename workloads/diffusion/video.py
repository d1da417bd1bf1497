"""This module holds what the adapters of video models share."""

from typing import Any

import torch
from torch import Tensor

from workloads.diffusion.adapter import Adapter
from workloads.diffusion.geometry import latent_frames


class Video(Adapter):
    """Video is the base of video models' adapters. It stacks the frames as further rows of the token grid."""

    def latent_shape(self, batch_size: int) -> tuple[int, ...]:
        if self.given_shape is not None:
            return batch_size, self.channels, *self.given_shape[2:]
        frames, channels = latent_frames(self.config), self.net.config.in_channels
        return batch_size, channels, frames, self.rows // frames * self.side, self.columns * self.side

    @property
    def token_sides(self) -> tuple[int, ...]:
        frames = self.latent_shape(1)[2]
        return frames, self.rows // frames, self.columns

    def noise(self, generator: torch.Generator, batch_size: int) -> Tensor:
        # The pipelines draw it in float32, whatever the model's dtype.
        return torch.randn(self.latent_shape(batch_size), generator=generator, dtype=torch.float32)

    def to_tokens(self, latent: Tensor) -> Tensor:
        return super().to_tokens(latent.flatten(2, 3))

    def to_latent(self, tokens: Tensor) -> Tensor:
        return super().to_latent(tokens).reshape(self.latent_shape(len(tokens)))


def unscale_channels(vae: Any, latent: Tensor) -> Tensor:
    """Undo the scaling of a VAE whose config has a mean and a deviation for each channel."""
    mean, std = latent.new_tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
    return latent * std + mean
