"""This module makes random tensors that depend only on a name, on any rank, device and torch version.

torch's CUDA generator gives other numbers on another kind of GPU, and a CPU generator would take minutes for
a large model. A counter-based hash has neither fault.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF
_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}


def uniform(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return a float32 tensor of uniform random numbers with mean 0 and variance 1."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    keys = [int.from_bytes(digest[start : start + 4]) for start in (0, 4, 8)]
    out = torch.empty(math.prod(shape), device=device)
    chunk = _CHUNK[device.type]
    for start in range(0, len(out), chunk):
        x = torch.arange(start, min(start + chunk, len(out)), device=device)
        for key in keys:  # each round is a bijection of 32 bits, and cannot overflow 64
            x = x.bitwise_xor_(key).mul_(0x2C1B3C6D).bitwise_and_(_MASK)
            x = x.bitwise_xor_(x >> 15)
        out[start : start + chunk] = x >> 8
    return out.sub_(2**23).mul_(math.sqrt(3) / 2**23).view(*shape)
