"""Attention on one device. Tensors are [batch, tokens, heads, head size] throughout `parallel`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends import cuda

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

aten = torch.ops.aten


@dataclass(frozen=True)
class Kernel:
    """One of SDPA's fused backends, called directly: ring needs the log-sum-exp that SDPA drops.

    Every strategy uses the same one, so that rows differ by their layout alone.
    """

    backend: str

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        needs_lse = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        return self._run(q, k, v, needs_lse)[0].transpose(1, 2)

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp as [batch, tokens, heads, 1] in float32."""
        out, lse = self._run(q, k, v, True)[:2]
        lse = lse.flatten(2)[..., : q.shape[1]]  # the efficient backend pads it
        return out.transpose(1, 2), lse.transpose(1, 2).unsqueeze(-1)

    def _run(self, q: Tensor, k: Tensor, v: Tensor, lse: bool) -> tuple[Tensor, ...]:
        qkv = [x.transpose(1, 2) for x in (q, k, v)]
        if self.backend == "cudnn":
            return aten._scaled_dot_product_cudnn_attention(*qkv, None, lse)
        if self.backend == "efficient":
            return aten._scaled_dot_product_efficient_attention(*qkv, None, lse)
        if q.is_cuda:
            return aten._scaled_dot_product_flash_attention(*qkv)
        return aten._scaled_dot_product_flash_attention_for_cpu(*qkv)


def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """The first backend that this device, dtype and head size can use."""
    if device.type != "cuda":
        return Kernel("flash")
    x = torch.empty(1, 1, 128, head_size, device=device, dtype=dtype)
    params = cuda.SDPAParams(x, x, x, None, 0.0, False, False)
    # cuDNN leads from Hopper on. SDPA pads odd head sizes for flash; the operator itself does not.
    if torch.cuda.get_device_capability(device)[0] >= 9 and cuda.can_use_cudnn_attention(params):
        return Kernel("cudnn")
    if head_size % 8 == 0 and cuda.can_use_flash_attention(params):
        return Kernel("flash")
    if cuda.can_use_efficient_attention(params):
        return Kernel("efficient")
    raise ValueError(f"no fused attention backend on this GPU takes head size {head_size} in {dtype}")
