"""This module runs parts of a block as one kernel when compiled for a GPU, and in plain torch otherwise.

Most are custom operators, because the compiler would take torch's apart again. None has a backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import torch_internals

_LARGE_OUTPUT = 2**27  # elements: a video's tokens times a model's width


def fusing(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cuda


def linear_before_elementwise(layer: Any, x: Tensor) -> Tensor:
    """Apply a layer whose output goes into a norm or a residual, and let that kernel add its bias.

    cuBLAS has faster kernels for a large product if it has no bias.
    """
    has_bias = type(layer) is nn.Linear and layer.bias is not None
    if fusing(x) and has_bias and x.shape[:-1].numel() * len(layer.weight) >= _LARGE_OUTPUT:
        return F.linear(x, layer.weight) + layer.bias
    return layer(x)


def linear_gelu(layer: Any, x: Tensor) -> Tensor:
    """Apply a layer and a tanh GELU. Fused, they spare a pass over a block's widest activation."""
    if fusing(x) and x.numel() and isinstance(layer, nn.Linear) and layer.bias is not None:
        return _linear_gelu(x, layer.weight, layer.bias)
    return F.gelu(layer(x), approximate="tanh")


class LinearGelu(nn.Module):
    def __init__(self, proj: nn.Linear) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, x: Tensor) -> Tensor:
        return linear_gelu(self.proj, x)


@torch.library.custom_op("shardsweep::linear_gelu", mutates_args=(), device_types="cuda")
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch_internals.addmm_gelu(bias, x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])


@_linear_gelu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def can_norm_and_rotate(heads: Tensor) -> bool:
    """Return whether `norm_and_rotate` takes these heads, whose size must be a power of two."""
    size = heads.shape[-1]
    return fusing(heads) and size & (size - 1) == 0


@torch.library.custom_op("shardsweep::norm_and_rotate", mutates_args=())
def norm_and_rotate(
    streams: list[Tensor], gains: list[Tensor], cos: Tensor, sin: Tensor, eps: float
) -> Tensor:
    """Apply the RMS norm and the rotation to queries and keys, as `rotary.norm_and_rotate` describes."""
    from workloads.kernels import rotary  # only torch's GPU builds bring Triton

    return rotary.norm_and_rotate(streams, gains, cos, sin, eps)


@norm_and_rotate.register_fake
def _(streams: list[Tensor], gains: list[Tensor], cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    return streams[0].new_empty(len(streams[0]), len(cos), 2, *streams[0].shape[3:])


def is_short(q: Tensor, kv: Tensor) -> bool:
    """Return whether `short_attention` takes these heads and this length of text."""
    return q.element_size() == 2 and 64 < q.shape[-1] <= 80 and kv.shape[1] <= 64


@torch.library.custom_op("shardsweep::short_attention", mutates_args=())
def short_attention(q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
    """Attend to a short text.

    `kv` is [batch, word, (k, v), head, size], and `bias` has a value for each word.
    """
    from workloads.kernels import cross

    return cross.attend(q, kv, bias)


@short_attention.register_fake
def _(q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
    return q.new_empty(q.shape)
