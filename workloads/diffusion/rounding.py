"""This module measures how far rounding alone moves a model's prediction, to widen its tolerance by that.

The prediction is repeated with each input value moved up or down by one rounding step. Every later sum then
rounds another way, as it does under another layout or kernel. No float32 copy of the model is needed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parallel.torch_internals import tree_map_only
from workloads.diffusion.engine.attention import unrounded
from workloads.lossy import UNROUNDED, WithinStep

_TRIALS = 2
_INPUTS = ("hidden_states", "sample", "encoder_hidden_states")

Nudge = Callable[[Any], Any]  # returns its argument, with each floating-point tensor in it moved


def measure_rounding(predict: Callable[[Nudge], Tensor], dtype: torch.dtype) -> float:
    """Return the largest relative distance that nudged inputs put between two predictions.

    `predict` passes its inputs through the function that it is given. Every rank gets the same nudges.
    """
    first = predict(lambda inputs: inputs).double()
    others = (predict(_nudge(seed, dtype)).double() for seed in range(_TRIALS))
    distances = torch.stack([(other - first).norm() / first.norm() for other in others])
    return float(distances.nan_to_num(0, posinf=0).max())  # another check reports values that are not finite


def by_saved_tensor(
    measure: Callable[[], float], nets: list[nn.Module], methods: WithinStep
) -> dict[str, float]:
    """Return `measure()` for `first_step`. Under FP8 or sparsity, also measure its unrounded twin."""
    found = {"first_step": measure()}
    if methods.on:
        with unrounded(*nets):
            found[UNROUNDED["first_step"]] = measure()
    return found


def rounding_of_call(forward: Callable[..., Tensor], args: Any, kwargs: Any, dtype: torch.dtype) -> float:
    """Apply `measure_rounding` to a call of a diffusers model, whose latent comes first or by name."""
    named = {name: kwargs[name] for name in _INPUTS if name in kwargs}

    def predict(nudge: Nudge) -> Tensor:
        return forward(*nudge(args[:1]), *args[1:], **kwargs | nudge(named))

    return measure_rounding(predict, dtype)


def _nudge(seed: int, dtype: torch.dtype) -> Nudge:
    generator = torch.Generator().manual_seed(seed)

    def moved(tensor: Tensor) -> Tensor:
        # Timesteps, guidance and positions have fewer dimensions, and every layout reads them exactly.
        if not tensor.is_floating_point() or tensor.ndim < 3:
            return tensor
        upwards = torch.rand(tensor.shape, generator=generator).to(tensor.device) < 0.5
        rounded = tensor.to(dtype)
        return rounded.nextafter(torch.where(upwards, 2 * rounded, 0)).to(tensor.dtype)

    return lambda inputs: tree_map_only(Tensor, moved, inputs)
