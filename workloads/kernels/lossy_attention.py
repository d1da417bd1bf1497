"""This module runs FP8 or sparse attention with a GPU kernel where there is one, and emulates it elsewhere.

The kernels are imported late, because only torch's GPU builds bring Triton.
"""

import torch
from torch import Tensor

from parallel.kernel import Part
from results.store.records import EMULATED
from workloads.kernels import blockwise, e4m3
from workloads.kernels.blockwise import BLOCK, Selection


def attend(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, fp8: bool, selection: Selection | None = None
) -> Part:
    """Return the output in `dtype`, and the log-sum-exp.

    Under `fp8` the keys' mean is taken out first, which shifts the log-sum-exp. Packed keys have none.
    """
    mean = None
    if fp8 and not e4m3.is_packed(k):
        has_padding = selection is not None and len(selection.keys) < k.shape[1]
        mean = blockwise.key_mean(k[:, selection.keys] if selection and has_padding else k)
    if not _has_gpu_kernel(q.device, dtype, fp8, selection.block_size if selection else BLOCK):
        return blockwise.attend(q, k, v, mean, dtype, fp8, selection)
    from workloads.kernels import blockwise_gpu

    return blockwise_gpu.attend(q, k, v, mean, dtype, fp8, selection)


def kernel_name(
    device: torch.device, dtype: torch.dtype, size: int, fp8: bool, block_size: int | None
) -> str:
    """Return the name of the kernel that `attend` runs for heads of this `size`."""
    if not _has_gpu_kernel(device, dtype, fp8, block_size or BLOCK):
        return EMULATED
    from workloads.kernels import blockwise_gpu

    return blockwise_gpu.best_kernel(device, dtype, size, fp8)


def pack(x: Tensor, mean: Tensor | None = None) -> Tensor:
    """Do as `e4m3.pack` does, in one kernel where the device has FP8."""
    if not e4m3.is_native(x.device):
        return e4m3.pack(x, mean)
    from workloads.kernels import operands

    return operands.pack(x, mean)


def _has_gpu_kernel(device: torch.device, dtype: torch.dtype, fp8: bool, block_size: int) -> bool:
    multiplies = e4m3.is_native(device) if fp8 else device.type == "cuda" and dtype.itemsize == 2
    return multiplies and block_size % BLOCK == 0
