"""This module runs an MLP whose tanh GELU is fused into one of its two matrix products."""

from typing import Any

from torch import Tensor, nn

from parallel.tensor import completed, own_part, side_by_side
from workloads.kernels.fused import linear_before_elementwise, linear_gelu


def gelu_mlp(first: Any, second: Any, x: Tensor, beside: Tensor | None = None) -> Tensor:
    """Apply `first`, the GELU and `second`, whose input is `beside` followed by the GELU's output."""
    local = own_part(second)
    if hasattr(local, "after_gelu"):
        return completed(second, local.after_gelu(first(x), beside))
    wide = linear_gelu(first, x)
    return linear_before_elementwise(second, wide) if beside is None else side_by_side(second, beside, wide)


class GeluMlp(nn.Module):
    """GeluMlp replaces diffusers' `FeedForward`, and keeps its layers."""

    def __init__(self, feed_forward: Any) -> None:
        super().__init__()
        self.net = feed_forward.net

    def forward(self, x: Tensor) -> Tensor:
        return gelu_mlp(self.net[0].proj, self.net[2], x)
