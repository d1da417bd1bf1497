"""This module is tensor parallelism: every rank sees all tokens, and holds a slice of each large weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.comm import Group
from parallel.uncompiled import InPlace


@dataclass(frozen=True)
class Column:
    """Column marks a linear layer that is split by output features. Its output stays split.

    `parts` gives the relative widths of an output that packs several projections.
    """

    parts: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class Row:
    """Row marks a linear layer that is split by input features. Its output is summed over the ranks.

    `parts` gives the relative widths of an input that joins several column-split outputs. With `whole_input`,
    every rank has the whole input and takes its slice of it.
    """

    parts: tuple[int, ...] = (1,)
    whole_input: bool = False


@dataclass(frozen=True)
class Norm:
    """Norm marks an RMS norm over features that are split."""


Plan = Mapping[str, Column | Row | Norm]


def split(block: nn.Module, plan: Plan, group: Group) -> None:
    """Keep this rank's slice of each layer that `plan` names and `block` has."""
    if group.size == 1:
        return
    layers = dict(block.named_modules())
    for path, how in plan.items():
        if (layer := layers.get(path)) is None:
            continue
        if isinstance(how, Column):
            for name, whole in list(layer.named_parameters()):
                setattr(layer, name, _slice(whole, 0, group, how.parts))
        else:
            block.set_submodule(
                path, _Row(layer, how, group) if isinstance(how, Row) else _Norm(layer, group)
            )


def connect(model: nn.Module, group: Group) -> None:
    """Make split layers sum over `group`. This is a separate step because weights outlive a mesh."""
    for layer in model.modules():
        if isinstance(layer, _Summed):
            layer.total = InPlace(lambda x: group.all_reduce(x))


def own_part(layer: Any) -> Any:
    """Return the part of a linear layer that this rank computes. Pass its output to `completed`."""
    return layer.linear if isinstance(layer, _Row) else layer


def completed(layer: Any, out: Tensor) -> Tensor:
    """Turn the output of a layer's `own_part` into the layer's output. `out` may be overwritten."""
    if not isinstance(layer, _Row):
        return out
    out = layer.total(out)
    return out if layer.bias is None else out + layer.bias


def side_by_side(layer: Any, *parts: Tensor) -> Tensor:
    """Apply a linear layer to `parts` joined along their features, without copying them together."""
    linear = own_part(layer)
    if not isinstance(linear, nn.Linear):  # a wrapper, such as a LoRA's, is more than its weight
        return layer(torch.cat(parts, dim=-1))
    weights = linear.weight.split([part.shape[-1] for part in parts], dim=1)
    first, *others = (F.linear(part, weight) for part, weight in zip(parts, weights, strict=True))
    out = sum(others, first)
    return completed(layer, out if linear.bias is None else out + linear.bias)


def _slice(whole: Tensor, dim: int, group: Group, parts: tuple[int, ...] = (1,)) -> nn.Parameter:
    unit = whole.shape[dim] // sum(parts)
    sections = whole.split([unit * part for part in parts], dim)
    # `cat` copies, so the whole weight is freed.
    share = torch.cat([section.chunk(group.size, dim)[group.rank] for section in sections], dim)
    return nn.Parameter(share, requires_grad=False)


class _Summed(nn.Module):
    total: InPlace


class _Row(_Summed):
    def __init__(self, linear: nn.Module, how: Row, group: Group) -> None:
        super().__init__()
        self.linear = nn.Linear(1, 1, bias=False, device="meta")
        self.linear.weight = _slice(linear.get_parameter("weight"), 1, group, how.parts)
        self.bias = dict(linear.named_parameters()).get("bias")
        self.start = group.rank * self.weight.shape[1] if how.whole_input else 0

    @property
    def weight(self) -> Tensor:
        return self.linear.weight

    def forward(self, x: Tensor) -> Tensor:
        return completed(self, self.linear(x.narrow(-1, self.start, self.linear.weight.shape[1])))


class _Norm(_Summed):
    def __init__(self, norm: Any, group: Group) -> None:
        super().__init__()
        self.weight = _slice(norm.get_parameter("weight"), 0, group)
        self.features = group.size * len(self.weight)
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        mean_square = self.total(x.float().square().sum(-1, keepdim=True)) / self.features
        return (x * torch.rsqrt(mean_square + self.eps) * self.weight).to(x.dtype)
