"""An MLP with a tanh GELU, which is fused into one of the two products, whichever can take it."""

from typing import Any

from torch import Tensor, nn

from parallel.tensor import completed, own_part, side_by_side
from workloads.kernels.fused import linear_gelu


def gelu_mlp(first: Any, second: Any, x: Tensor, beside: Tensor | None = None) -> Tensor:
    """`second` takes `beside` too, ahead of the GELU's output."""
    if hasattr(own := own_part(second), "after_gelu"):
        return completed(second, own.after_gelu(first(x), beside))
    wide = linear_gelu(first, x)
    return second(wide) if beside is None else side_by_side(second, beside, wide)


class GeluMlp(nn.Module):
    """Stands in for diffusers' `FeedForward`, whose layers it keeps."""

    def __init__(self, feed_forward: Any) -> None:
        super().__init__()
        self.net = feed_forward.net

    def forward(self, x: Tensor) -> Tensor:
        return gelu_mlp(self.net[0].proj, self.net[2], x)
