"""This module makes a `Kernel` of each backend. One that cannot take the inputs raises `Unavailable`."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parallel import torch_internals
from parallel.kernel import Kernel
from workloads.base import Unavailable
from workloads.runtime.tuning import compiled
from workloads.spec import locate

SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def only(backend: str) -> AbstractContextManager[Any]:
    """Restrict SDPA to one backend.

    Inside, SDPA uses this backend or fails. Any other name leaves it free.
    """
    return sdpa_kernel(SDPA[backend]) if backend in SDPA else nullcontext()


def sdpa_choice(backend: str, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> str:
    """Return the backend that SDPA would run on these [batch, head, token, size] inputs."""
    with warnings.catch_warnings(record=True) as caught, only(backend):
        warnings.simplefilter("always")
        try:
            chosen = SDPBackend(torch_internals.sdpa_choice(q, k, v, causal))
        except RuntimeError as error:
            # torch gives its reasons as warnings, under a heading for each backend.
            texts = [str(warning.message).partition(" (Triggered internally")[0] for warning in caught]
            reasons = [text for text in texts if "not used because" not in text and "disabled" not in text]
            if q.device.type == "cpu" and backend != "flash":
                reasons = ["it needs a GPU"]
            why = " ".join(reasons) or str(error)
            raise Unavailable(f"SDPA's {backend} backend cannot run this: {why}") from None
    return next((name for name, member in SDPA.items() if member == chosen), chosen.name.lower())


def build(kernel: Kernel, like: list[Tensor], ring: bool, compile_it: bool) -> Kernel:
    """Return a kernel that runs `kernel.backend` on inputs `like` these [batch, head, token, size] ones."""
    name, options = kernel.backend, (kernel.causal, kernel.scale)
    if name == "flex":
        return _flex(kernel, like, ring, compile_it)
    if name != "auto" and name not in SDPA:
        try:
            function = locate(name)
        except ImportError as error:
            raise Unavailable(f"{name} cannot be imported: {error}") from None
        return _Function(name, *options, torch.compile(function) if compile_it else function)

    q, k, v = like
    name = sdpa_choice(name, q, k, v, kernel.causal)
    if not ring:
        return _Function(name, *options, F.scaled_dot_product_attention)
    if name == "math":
        return _Math(name, *options)
    if q.is_cuda and q.shape[-1] % 8:
        raise Unavailable(f"ring calls {name} without SDPA's padding, so 8 must divide the head size")
    return Kernel(name, *options)


def plain(q: Tensor, k: Tensor, v: Tensor, scale: Any, first_row: int | None) -> tuple[Tensor, Tensor]:
    """Return attention's output and log-sum-exp, by the definition. `first_row` makes it causal."""
    scores = q.float() @ k.float().mT * scale
    if first_row is not None:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(first_row + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores.softmax(-1) @ v.float(), scores.logsumexp(-1, keepdim=True)


@dataclass(frozen=True)
class _Function(Kernel):
    """_Function runs any function that has SDPA's signature."""

    function: Callable[..., Tensor] = F.scaled_dot_product_attention

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qkv = (x.transpose(1, 2) for x in (q, k, v))
        return self.function(*qkv, is_causal=self.causal, scale=self.scale).transpose(1, 2)


class _Recomputed(Kernel):
    """_Recomputed gives ring a backward pass by repeating the forward, whose log-sum-exp has a gradient."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            part, part_lse = self.with_lse(*inputs)
        grad_part = grad * (part_lse - lse).exp()
        grad_lse = (grad_part * (part.float() - out)).sum(-1, keepdim=True)
        return torch.autograd.grad((part, part_lse), inputs, (grad_part.to(part.dtype), grad_lse))


class _Math(_Recomputed):
    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = plain(q, k, v, self.scale, 0 if self.causal else None)
        return out.transpose(1, 2), lse.transpose(1, 2)


@dataclass(frozen=True)
class _Flex(_Recomputed):
    function: Callable[..., Any] = field(kw_only=True)
    mask: Any = field(kw_only=True)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._flex(q, k, v).transpose(1, 2)

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from torch.nn.attention.flex_attention import AuxRequest

        out, aux = self._flex(q, k, v, return_aux=AuxRequest(lse=True))
        return out.transpose(1, 2), aux.lse.transpose(1, 2).unsqueeze(-1)

    def _flex(self, *qkv: Tensor, **options: Any) -> Any:
        mask = self.mask if self.causal else None
        return self.function(*(x.transpose(1, 2) for x in qkv), block_mask=mask, scale=self.scale, **options)


def _flex(kernel: Kernel, like: list[Tensor], ring: bool, compile_it: bool) -> Kernel:
    # It imports the compiler, which takes seconds that no other backend needs.
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, tokens = like[0], like[0].shape[2]
    if not q.is_cuda and q.requires_grad:
        raise Unavailable("FlexAttention has no backward pass on a CPU")
    if not q.is_cuda and ring and compile_it:
        raise Unavailable("compiled FlexAttention returns no log-sum-exp on a CPU, and ring needs it")
    if q.is_cuda and compile_it and q.shape[-1] < 16:
        raise Unavailable("FlexAttention needs a head size of 16 or more")
    mask = None
    if kernel.causal:
        # Uncompiled, it holds the whole mask at once.
        create: Any = torch.compile(create_block_mask) if compile_it and tokens > 2**14 else create_block_mask
        mask = create(lambda b, h, row, key: row >= key, None, None, tokens, tokens, q.device)
    function: Any = compiled(flex_attention) if compile_it else flex_attention
    return _Flex("flex", kernel.causal, kernel.scale, function=function, mask=mask)
