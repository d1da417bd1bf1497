"""This module computes attention on one device.

Tensors are [batch, tokens, heads, head size] throughout `parallel`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from parallel import packing
from parallel.torch_internals import ATTENTION, ATTENTION_BACKWARD

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Part = tuple[Tensor, Tensor]  # attention over some of the keys, and its log-sum-exp


@dataclass(frozen=True)
class Kernel:
    """A Kernel calls one of SDPA's fused backends directly, because ring needs the log-sum-exp that SDPA
    drops.
    """

    backend: str
    causal: bool = False
    scale: float | None = None  # None is 1 / sqrt(head size)

    @property
    def name(self) -> str:
        """The name of the backend that has run."""
        return self.backend

    def for_block(self, source: int) -> "Kernel":
        """Return the kernel for the keys that a ring receives from its rank `source`."""
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        needs_lse = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        return self._run(q, k, v, needs_lse)[0].transpose(1, 2)

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and each query's log-sum-exp as [batch, tokens, heads, 1] in float32."""
        out, lse = self._run(q, k, v, True)[:2]
        lse = lse.flatten(2)[..., : q.shape[1]]  # the efficient backend pads it
        return out.transpose(1, 2), lse.transpose(1, 2).unsqueeze(-1)

    def merge(self, out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
        """Combine the results for two sets of keys into attention over both, in float32."""
        weight = torch.sigmoid(other_lse - lse)
        return torch.lerp(out.float(), other.float(), weight), torch.logaddexp(lse, other_lse)

    def merge_all(self, parts: Iterator[Part], dtype: torch.dtype) -> Part:
        """Combine the results for any number of sets of keys, and return the output in `dtype`."""
        out, lse = next(parts)
        for part in parts:
            out, lse = self.merge(out, lse, *part)
        return out.to(dtype), lse

    def pack(self, tensors: Sequence[Tensor], peers: int) -> Tensor:
        return packing.pack(tensors, peers)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        """Return these keys' part of the gradients of q, k and v, given `out` and `lse` over all keys."""
        grad, q, k, v, out = (x.contiguous().transpose(1, 2) for x in (grad, q, k, v, out))
        lse = lse.squeeze(-1).transpose(1, 2).contiguous()
        shapes = None, None, q.shape[2], k.shape[2]  # dense, so no offsets of ragged sequences
        spare = _spare_outputs(self.backend, q.device, q.dtype, q.shape[-1])
        rest: tuple[Any, ...]
        if self.backend == "cudnn":
            operator = ATTENTION_BACKWARD["cudnn"]
            lse = lse.view(*lse.shape, *spare[1].shape[3:])
            rest = out, lse, *spare[6:8], None, *shapes, 0.0, self.causal
        elif self.backend == "efficient":
            operator = ATTENTION_BACKWARD["efficient"]
            lse = lse if torch.version.hip else F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
            rest = None, out, lse, *spare[2:4], 0.0, [True, True, True, False], self.causal
        elif q.is_cuda:
            operator = ATTENTION_BACKWARD["flash"]
            rest = out, lse, *shapes, 0.0, self.causal, *spare[6:8]
        else:
            operator = ATTENTION_BACKWARD["flash_cpu"]
            rest = out, lse, 0.0, self.causal
        return tuple(x.transpose(1, 2) for x in operator(grad, q, k, v, *rest, scale=self.scale)[:3])

    def _run(self, q: Tensor, k: Tensor, v: Tensor, lse: bool) -> tuple[Tensor, ...]:
        qkv = [x.transpose(1, 2) for x in (q, k, v)]
        options = {"is_causal": self.causal, "scale": self.scale}
        if self.backend == "cudnn":
            return ATTENTION["cudnn"](*qkv, None, lse, **options)
        if self.backend == "efficient":
            return ATTENTION["efficient"](*qkv, None, lse, **options)
        if q.is_cuda:
            return ATTENTION["flash"](*qkv, **options)
        return ATTENTION["flash_cpu"](*qkv, **options)


@cache
def _spare_outputs(backend: str, device: torch.device, dtype: torch.dtype, size: int) -> tuple[Tensor, ...]:
    """Return a small forward call's outputs.

    A backward operator requires their dropout state, whose form varies with torch's build.
    """
    x = torch.zeros(1, 128, 1, size, device=device, dtype=dtype)
    return Kernel(backend)._run(x, x, x, True)


def usable_backends(device: torch.device, dtype: torch.dtype, head_size: int) -> list[str]:
    """Return the backends that can run on this device. The one that is usually fastest comes first."""
    if device.type != "cuda":
        return ["flash"]
    x = torch.empty(1, 1, 128, head_size, device=device, dtype=dtype)
    params = cuda.SDPAParams(x, x, x, None, 0.0, False, False)
    # cuDNN leads from Hopper on. SDPA pads odd head sizes for flash; the operator itself does not.
    usable = {
        "cudnn": torch.cuda.get_device_capability(device)[0] >= 9 and cuda.can_use_cudnn_attention(params),
        "flash": head_size % 8 == 0 and cuda.can_use_flash_attention(params),
        "efficient": cuda.can_use_efficient_attention(params),
    }
    return [backend for backend, can in usable.items() if can]


def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    if usable := usable_backends(device, dtype, head_size):
        return Kernel(usable[0])
    raise ValueError(f"no fused attention backend on this GPU takes head size {head_size} in {dtype}")
