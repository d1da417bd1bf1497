"""This module provides the computation that the probe runs between transfers, in place of a real model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

_CPU_PASSES = 16  # over all ranks; they take a few milliseconds, like half a block of a mini model


def filler(device: torch.device, ranks: int) -> Callable[[], None]:
    """Return a function that runs this rank's share of the computation between two transfers."""
    compute = _product(device) if device.type == "cuda" else _small_layers(max(_CPU_PASSES // ranks, 1))
    compute()
    return compute


def calibration_work(device: torch.device) -> Callable[[], None]:
    """Return a function that does a fixed amount of computation, to measure how fast a core is running."""
    return filler(device, _CPU_PASSES)


def _product(device: torch.device) -> Callable[[], None]:
    matrix = torch.randn(4096, 4096, dtype=torch.float16, device=device) / 64

    def compute() -> None:
        F.gelu(matrix @ matrix)

    return compute


def _small_layers(passes: int) -> Callable[[], None]:
    """Return a function that runs small transformer layers, as a mini model does on a CPU.

    A large matrix product would mislead there: cores slow each other down most on small operators.
    """
    tokens = torch.randn(1, 64, 128)
    weight = torch.randn(128, 128) / 128**0.5

    @torch.inference_mode()  # as within a denoising loop, where operators are dispatched faster
    def compute() -> None:
        for _ in range(passes):
            heads = F.linear(F.layer_norm(tokens, [128]), weight).unflatten(2, (8, 16)).transpose(1, 2)
            attended = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
            F.gelu(F.linear(attended, weight)).add_(tokens)

    return compute
