"""This module runs linear layers in FP8, with a scale for each output feature and for each token.

Because the scales are powers of two, a tensor-parallel slice of a layer is rounded as the whole layer is.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import torch_internals
from results.store.records import FP8_EMULATED, Cell
from workloads.kernels.e4m3 import FORMAT, TOP, is_native, rounded
from workloads.kernels.fused import fusing

_TILE = 16  # the tensor cores take widths that are multiples of this


def quantize(block: nn.Module, shared: Container[nn.Module] = ()) -> None:
    """Convert a block's linear layers to FP8, except those that are `shared` with other code."""
    for path, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear) and layer not in shared:
            block.set_submodule(path, Linear(layer))


def columns(kind: str, device: torch.device) -> dict[str, Cell]:
    """Return a row's cells for the value `kind` of the key `quantize`."""
    return {} if kind == "none" else {FP8_EMULATED: not is_native(device)}


@contextmanager
def weights_only(*nets: nn.Module) -> Iterator[None]:
    """For a while, round no activations. Then two layouts differ as little as they do without FP8."""
    layers = [layer for layer in nn.ModuleList(nets).modules() if isinstance(layer, Linear)]
    for layer in layers:
        layer.rounds_input = False
    try:
        yield
    finally:
        for layer in layers:
            layer.rounds_input = True


class Linear(nn.Module):
    """This linear layer holds its FP8 weight as bytes, which gloo can gather and `to(dtype)` leaves alone."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        values, scale = rounded(layer.weight.detach())
        self.weight = nn.Parameter(values.view(torch.uint8), requires_grad=False)
        self.scale, self.bias = nn.Parameter(scale, requires_grad=False), layer.bias
        self.tiled = not any(side % _TILE for side in values.shape)
        self.rounds_input = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.multiplies(x):
            return _emulated(x, self.weight, self.scale, self.bias, self.rounds_input)
        return _product(*rounded(x), self.weight, self.scale, self.bias, x.dtype)

    def multiplies(self, x: Tensor) -> bool:
        """Return whether the tensor cores take this input in FP8."""
        return self.tiled and self.rounds_input and x.numel() > 0 and is_native(x.device)

    def after_gelu(self, x: Tensor, beside: Tensor | None) -> Tensor:
        """Apply the layer to `beside` followed by the tanh GELU of `x`."""
        if fusing(x) and self.multiplies(x):
            return _product(*_rounded_gelu(x, beside), self.weight, self.scale, self.bias, x.dtype)
        x = F.gelu(x, approximate="tanh")
        return self(x if beside is None else torch.cat([beside, x], dim=-1))


@torch.library.custom_op("shardsweep::fp8_rounded_gelu", mutates_args=())
def _rounded_gelu(x: Tensor, beside: Tensor | None) -> tuple[Tensor, Tensor]:
    from workloads.kernels.gelu_fp8 import rounded_gelu  # only torch's GPU builds bring Triton

    return rounded_gelu(x, beside, TOP)


@_rounded_gelu.register_fake
def _(x: Tensor, beside: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[:-1], x.shape[-1] + (0 if beside is None else beside.shape[-1])
    return x.new_empty(*rows, width, dtype=FORMAT), x.new_empty(*rows, 1, dtype=torch.float32)


@torch.library.custom_op("shardsweep::fp8_product", mutates_args=())
def _product(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, row_scales = (part.reshape(-1, part.shape[-1]).contiguous() for part in (x, x_scale))
    # With scales by row, only bfloat16 comes out on every GPU.
    bias = None if bias is None else bias.bfloat16()
    weight, scale = weight.view(FORMAT).T, scale.float().T
    try:
        out = torch_internals.scaled_mm(rows, weight, row_scales, scale, bias)
    except RuntimeError as error:  # cuBLAS has no such kernel for a few very wide rows with a bias
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        unscaled = scale.new_ones(())
        out = torch_internals.scaled_mm(rows, weight, unscaled, unscaled, None) * row_scales * scale
        out = out if bias is None else out + bias
    return out.to(dtype).view(*x.shape[:-1], -1)


@torch.library.custom_op("shardsweep::fp8_emulated", mutates_args=())
def _emulated(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, rounds_input: bool) -> Tensor:
    """Emulate the layer. It is a custom operator, as the compiler cannot emit FP8 for a GPU without it."""
    wide = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # either holds FP8 exactly

    def widened(values: Tensor, by_row: Tensor) -> Tensor:
        return values.to(wide) * by_row.to(wide)

    inputs = widened(*rounded(x)) if rounds_input else x.to(wide)
    out = F.linear(inputs, widened(weight.view(FORMAT), scale), None if bias is None else bias.to(wide))
    return out.to(x.dtype).contiguous()


@_product.register_fake
def _(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)


@_emulated.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, bias: Any, rounds_input: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))
