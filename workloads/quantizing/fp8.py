"""Linear layers in FP8 (E4M3), with a scale for each output feature and, on the fly, for each token.

Scales are powers of two, which move the exponent and round nothing. So a value gets the same bits whichever
others share its scale, and a tensor slice of a layer is the slice of the whole layer in FP8.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import torch_internals
from results.store.records import FP8_EMULATED, Cell
from workloads.kernels.fused import fusing

FORMAT = torch.float8_e4m3fn
_TOP = 7  # a row's largest value lands from 2**7 to 2**8. The format ends at 448
_TILE = 16  # the tensor cores take widths that are multiples of this


def quantize(block: nn.Module, shared: Container[nn.Module] = ()) -> None:
    """Replace a block's linear layers, but for those that are `shared` with other code."""
    for path, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear) and layer not in shared:
            block.set_submodule(path, Linear(layer))


@torch.compiler.assume_constant_result
def is_native(device: torch.device) -> bool:
    """Whether the device multiplies in FP8. Elsewhere the same roundings are emulated."""
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def columns(kind: str, device: torch.device) -> dict[str, Cell]:
    """A row's cells, where the key `quantize` is `kind`."""
    return {FP8_EMULATED: not is_native(device)} if kind == "fp8" else {}


def layers_of(net: nn.Module) -> list["Linear"]:
    return [layer for layer in net.modules() if isinstance(layer, Linear)]


@contextmanager
def weights_only(*nets: nn.Module) -> Iterator[None]:
    """For a while, round no activations. Then two layouts differ as little as they do without FP8."""
    for layer in (layers := layers_of(nn.ModuleList(nets))):
        layer.rounds_input = False
    try:
        yield
    finally:
        for layer in layers:
            layer.rounds_input = True


class Linear(nn.Module):
    """Its weight is held as bytes, which gloo can gather and `to(dtype)` leaves alone."""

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
        """Whether the tensor cores take this input in FP8."""
        return self.tiled and self.rounds_input and x.numel() > 0 and is_native(x.device)

    def after_gelu(self, x: Tensor, beside: Tensor | None) -> Tensor:
        """The layer, of `beside` joined with the tanh GELU of `x`."""
        if fusing(x) and self.multiplies(x):
            return _product(*_rounded_gelu(x, beside), self.weight, self.scale, self.bias, x.dtype)
        x = F.gelu(x, approximate="tanh")
        return self(x if beside is None else torch.cat([beside, x], dim=-1))


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in FP8, and each row's scale. The compiler joins this to the norm before it."""
    x = x.float()
    exponent = x.abs().amax(-1, keepdim=True).clamp(min=2**-60).log2().floor() - _TOP
    return (x * (-exponent).exp2()).to(FORMAT), exponent.exp2()


@torch.library.custom_op("shardsweep::fp8_rounded_gelu", mutates_args=())
def _rounded_gelu(x: Tensor, beside: Tensor | None) -> tuple[Tensor, Tensor]:
    from workloads.kernels.gelu_fp8 import rounded_gelu  # only torch's GPU builds bring Triton

    return rounded_gelu(x, beside, _TOP)


@_rounded_gelu.register_fake
def _(x: Tensor, beside: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[:-1], x.shape[-1] + (0 if beside is None else beside.shape[-1])
    return x.new_empty(*rows, width, dtype=FORMAT), x.new_empty(*rows, 1, dtype=torch.float32)


@torch.library.custom_op("shardsweep::fp8_product", mutates_args=())
def _product(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, row_scales = (one.reshape(-1, one.shape[-1]).contiguous() for one in (x, x_scale))
    # With scales by row, only bfloat16 comes out on every GPU.
    bias = None if bias is None else bias.bfloat16()
    weight, scale = weight.view(FORMAT).T, scale.float().T
    try:
        out = torch_internals.scaled_mm(rows, weight, row_scales, scale, bias)
    except RuntimeError as error:  # cuBLAS has no such kernel for a few very wide rows with a bias
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        one = scale.new_ones(())
        out = torch_internals.scaled_mm(rows, weight, one, one, None) * row_scales * scale
        out = out if bias is None else out + bias
    return out.to(dtype).view(*x.shape[:-1], -1)


@torch.library.custom_op("shardsweep::fp8_emulated", mutates_args=())
def _emulated(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, rounds_input: bool) -> Tensor:
    """An operator of its own, as the compiler cannot convert to FP8 for a GPU that lacks it."""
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
