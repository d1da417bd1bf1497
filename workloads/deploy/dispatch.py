"""This module reroutes the attention of one transformer's diffusers processors over the ranks."""

import copy
import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from parallel.kernel import choose_kernel
from parallel.ring import ring
from parallel.ulysses import ulysses
from workloads.deploy.shards import Shards
from workloads.diffusion import diffusers_internals
from workloads.spec import BadInput

_MASKED = -10000.0  # finite, so that a ring's block of nothing but padding merges with a weight of zero
_kernel = functools.cache(choose_kernel)


def rerouted(processor: Any, shards: Shards) -> Any:
    """Return a copy of the processor that calls `_dispatch` in place of `dispatch_attention_fn`.

    We cannot register a backend with diffusers: its list is closed, and is shared by the whole process.
    """
    duplicate = copy.copy(processor)
    duplicate.__class__ = _rerouted_class(processor.__class__)
    diffusers_internals.set_parallel_config(duplicate, shards)
    return duplicate


@functools.cache
def _rerouted_class(base: Any) -> type:
    theirs = base.__call__
    names = theirs.__globals__ | {"dispatch_attention_fn": _dispatch}
    ours = types.FunctionType(theirs.__code__, names, None, theirs.__defaults__, theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    # The compiler would look the name up in the module that the code came from.
    return type(base.__name__, (base,), {"__call__": torch.compiler.disable(ours)})


def _dispatch(
    *args: Any, backend: Any = None, parallel_config: Shards | None = None, **kwargs: Any
) -> Tensor:
    if parallel_config is None:  # how a processor says that every rank has all the keys
        return dispatch_attention_fn(*args, backend=backend, **kwargs)
    return _attend(parallel_config, *args, **kwargs)


def _attend(
    shards: Shards,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend from this rank's queries to all ranks' keys. Tensors are [batch, token, head, size]."""
    mesh = shards.mesh
    heads, size = query.shape[2:]
    if is_causal or dropout_p:
        raise BadInput(f"{shards.owner} has causal attention or dropout, which cannot be split by its plan")
    if heads % mesh.ulysses.size:
        raise BadInput(f"ulysses must divide the heads: {mesh.ulysses.size} does not divide {heads}")
    if enable_gqa:
        key, value = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (key, value))
    scale = size**-0.5 if scale is None else scale
    if attn_mask is not None:
        query, key, value = _with_bias(query, key, value, _key_bias(shards, attn_mask, key), scale)
    kernel = replace(_kernel(query.device, query.dtype, query.shape[-1]), scale=scale)

    queries, keys = shards.lengths(1, query, key)
    if queries != keys:  # cross-attention, whose keys are few
        both = shards.gather(torch.stack([key, value]), 2, keys)
        return kernel(query, *both)[..., :size]
    rows = shards.by_ring_rank(keys)
    around: Callable[..., Tensor] = functools.partial(ring, mesh.ring, [sum(row) for row in rows], kernel)
    return ulysses(mesh.ulysses, rows[mesh.ring.rank], around, query, key, value)[..., :size]


def _key_bias(shards: Shards, mask: Tensor, key: Tensor) -> Tensor:
    """Return what the mask adds to each key's scores, as [batch, token, head, 1]."""
    mask = mask[:, None, None] if mask.ndim == 2 and len(mask) == len(key) else mask
    if mask.ndim != 4 or mask.shape[2:] != (1, key.shape[1]):
        raise BadInput(
            f"{shards.owner} has an attention mask that is not one value for each of a rank's keys"
        )
    bias = torch.where(mask, 0.0, _MASKED) if mask.dtype == torch.bool else mask.clamp(min=_MASKED)
    return bias.permute(0, 3, 1, 2).to(key.dtype).expand(*key.shape[:3], 1)


def _with_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> list[Tensor]:
    """Make the bias one more feature of each key, so that it travels with it and no kernel needs a mask."""
    q, k = torch.cat([q, torch.full_like(q[..., :1], 1 / scale)], dim=-1), torch.cat([k, bias], dim=-1)
    size = -(-q.shape[-1] // 8) * 8  # the kernels need a multiple of 8
    return [F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v)]
