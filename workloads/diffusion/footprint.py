"""This module works out the GPU memory of a whole pipeline, whose parts a sweep runs one after another."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from results.store.records import Cell
from workloads import memory
from workloads.diffusion.decode import Decoder


@dataclass
class Footprint:
    """A Footprint collects what each part of a generation needed on the GPU."""

    device: torch.device
    denoising: int  # all that was in use during the timed runs
    at_rest: int  # what the other parts cannot reuse: the CUDA context, the weights and any graph's memory
    vae_weights: int = 0
    decoding: int = 0  # beyond the VAE's weights

    @classmethod
    def after_denoising(cls, device: torch.device) -> "Footprint | None":
        """Start from the memory that the timed runs have left in use. Return None on a CPU."""
        denoising = memory.device_bytes(device)
        if denoising is None:
            return None
        torch.cuda.empty_cache()
        return cls(device, denoising, memory.device_bytes(device) or 0)

    def decode(self, decoder: Decoder, latent: Tensor) -> dict[str, Cell]:
        """Call the decoder, and note the memory that it needs."""
        columns, growth = memory.with_growth(self.device, partial(decoder, latent))
        self.vae_weights, self.decoding = decoder.weight_bytes, max(self.decoding, growth)
        return columns

    def total(self, encoders: int, encoders_offloaded: bool) -> int:
        """Return the most that is in use if the pipeline is placed as `parallelize` would place it."""
        staying, passing = (0, encoders) if encoders_offloaded else (encoders, 0)
        return staying + self.vae_weights + max(self.denoising, self.at_rest + max(self.decoding, passing))
