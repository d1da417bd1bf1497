"""This module rounds tensors to FP8 (E4M3) in plain torch.

Scales are powers of two, which move the exponent and round nothing. So a value gets the same bits whichever
other values share its scale, unless it is 2**13 times smaller than the largest of them.
"""

import torch
from torch import Tensor

FORMAT = torch.float8_e4m3fn
TOP = 7  # a row's largest value lands from 2**7 to 2**8. The format ends at 448
TRAILER = 16  # bytes after a packed head. The first is its scale's exponent, and the others align the next


@torch.compiler.assume_constant_result
def is_native(device: torch.device) -> bool:
    """Return whether the device multiplies in FP8. Elsewhere the same roundings are emulated."""
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, and each row's scale. The compiler joins this to the norm before it."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True).clamp(min=2**-60)
    exponent = largest.log2().floor() - TOP
    return (x * (-exponent).exp2()).to(FORMAT), exponent.exp2()


def pack(x: Tensor, mean: Tensor | None = None) -> Tensor:
    """Round each head of [batch, token, head, size] less `mean`, and return it with its scale as bytes."""
    values, scale = rounded(x if mean is None else x - mean[:, None])
    trailer = scale.log2().round().to(torch.int8).expand(*x.shape[:-1], TRAILER)
    return torch.cat([values.view(torch.uint8), trailer.view(torch.uint8)], dim=-1)


def is_packed(x: Tensor) -> bool:
    return x.dtype == torch.uint8


def head_size(x: Tensor) -> int:
    return x.shape[-1] - TRAILER * is_packed(x)


def unpack(x: Tensor) -> Tensor:
    """Return in float32 what `pack` packed. A tensor that is not packed is only converted."""
    if not is_packed(x):
        return x.float()
    values, trailer = x.split([head_size(x), TRAILER], dim=-1)
    return values.view(FORMAT).float() * trailer[..., :1].view(torch.int8).float().exp2()
