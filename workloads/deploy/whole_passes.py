"""This module is the CFG split of a transformer that has no adapter: each half makes whole forward passes.

A half does not see the other's passes, so `forward` must keep no state. diffusers' own transformers keep
theirs only in arguments, such as a cache of keys and values. Nothing is known of a user's code.
"""

import inspect
from collections.abc import Container, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from parallel.torch_internals import tree_leaves, version
from workloads.deploy import alterations, refusals
from workloads.deploy.branches import Branches
from workloads.deploy.planned import Planned
from workloads.diffusion.adapter import Arguments
from workloads.spec import BadInput

_PLAIN = Tensor | np.ndarray | np.generic | str | int | float | torch.dtype | torch.device | None


def why_not(net: Any, ours: Container[Hashable] = (), taken_over: Container[str] = ()) -> Iterator[str]:
    """Yield the reasons why a pass may depend on the passes before it. `ours` is not the user's code."""
    for path, layer in net.named_modules():
        if isinstance(layer, nn.Dropout) and layer.training and layer.p:
            yield f"cfg=2 cannot split the random numbers of {path}; call the transformer's eval() first"
    for code, name in alterations.users_code(net, taken_over):
        if code not in ours:
            yield f"cfg=2 needs an adapter for this {type(net).__name__}, because {name} may keep state"


class WholePasses:
    """WholePasses gives each pass of a planned transformer to one half of the ranks."""

    def __init__(self, planned: Planned, branches: Branches) -> None:
        self._planned, self._branches, self._net = planned, branches, planned.net
        self._return_dict = inspect.signature(self._net.forward).parameters.get("return_dict")
        self._wrappers = {code for code, _ in alterations.users_code(self._net)}  # they compile or offload

    def refresh(self) -> None:
        """Raise `BadInput` if the user has added code or dropout to the transformer since the split."""
        ours = self._wrappers | {hook.id for hook in self._planned.hooks}
        refusals.raise_first(why_not(self._net, ours, refusals.TAKEN_OVER))

    def __call__(self, given: Arguments) -> Any:
        for name, value in given.items():
            if other := [type(x).__name__ for x in tree_leaves(value) if not isinstance(x, _PLAIN)]:
                raise self._refusal(f"its argument {name} holds a {other[0]}, which may keep state")
        as_dict = bool(given.get("return_dict", self._return_dict and self._return_dict.default))
        predict, weight = partial(self._predict, given, as_dict), next(self._net.parameters())
        sample = self._branches.by_one_half(predict, None, weight.dtype, weight.device)
        return Transformer2DModelOutput(sample=sample) if as_dict else (sample,)

    def _predict(self, given: Arguments, as_dict: bool) -> Tensor:
        """Make the pass. The other half has assumed that it gives one tensor, and changes nothing else."""
        before = {name: _state(value) for name, value in given.items()}
        output = self._planned(given)
        if changed := [name for name, value in given.items() if _state(value) != before[name]]:
            raise self._refusal(f"its forward writes to the argument {changed[0]}")
        if as_dict:
            usual = isinstance(output, Mapping) and list(output) == ["sample"]
        else:
            usual = isinstance(output, tuple) and len(output) == 1
        if not (usual and isinstance(sample := output[0], Tensor)):
            raise self._refusal("its forward returns something other than one sample")
        return sample

    def _refusal(self, cause: str) -> BadInput:
        return BadInput(f"cfg=2 cannot split this {type(self._net).__name__}, because {cause}")


def _state(value: object) -> list[Any]:
    return [(id(x), version(x) if isinstance(x, Tensor) else None) for x in tree_leaves(value)]
