"""This module makes synthetic training batches for rectified flow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from workloads.audio_train.model import POOLED_WIDTH, TEXT_TOKENS, TEXT_WIDTH
from workloads.audio_train.spec import AudioTrainSpec

_NOISE_WINDOWS = 4096


class Batch(NamedTuple):
    data: Tensor
    noise: Tensor
    t: Tensor
    text: Tensor
    pooled: Tensor


class Batches:
    """This iterator yields a rank's samples (`local`) of a global batch that is equal in every layout.

    Only CPU generators give the same numbers on every kind of device, and they are too slow to run at each
    step. So the data are drawn once, and each step takes its noise from a random window of a longer row.
    """

    def __init__(self, keys: AudioTrainSpec, seed: int, local: range, device: torch.device) -> None:
        self.size = keys.batch_size
        self.local = local
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)
        seeds = torch.randint(2**32, (self.size,), generator=self.generator)[local.start : local.stop]
        generators = [torch.Generator().manual_seed(int(sample_seed)) for sample_seed in seeds]

        def draw(*shape: int) -> Tensor:
            samples = torch.empty(len(local), *shape, device=device)
            for sample, generator in zip(samples, generators, strict=True):
                sample.copy_(torch.randn(shape, generator=generator))
            return samples

        shape = 1, keys.y_res, keys.x_res
        self.data, self.noise = draw(*shape), draw(math.prod(shape) + _NOISE_WINDOWS)
        self.text, self.pooled = draw(TEXT_TOKENS, TEXT_WIDTH), draw(POOLED_WIDTH)

    def __next__(self) -> Batch:
        t = torch.randn(self.size, generator=self.generator).sigmoid()[self.local.start : self.local.stop]
        start = int(torch.randint(_NOISE_WINDOWS, (), generator=self.generator))
        noise = self.noise.narrow(1, start, self.data[0].numel()).view_as(self.data)
        return Batch(self.data, noise, t.to(self.device), self.text, self.pooled)
