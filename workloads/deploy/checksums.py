"""This module detects ranks whose transformers got different inputs, as after a callback on one rank.

Comparing at each step would wait for the device. So each input is folded into a few sums on the device, and
the ranks compare those when the call ends.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.torch_internals import tree_leaves
from workloads.deploy.peers import Disagreement, Peers

_SUMS = 251  # a prime, so that moving values along an axis changes the sums
_EXACT = 1e-6
_ROUNDED = 0.1  # how far apart 16-bit encoders may come out on different GPUs


class Checksums:
    """Checksums holds the sums of each input over one call of a pipeline."""

    def __init__(self) -> None:
        self._first: dict[str, Tensor] = {}
        self._total: dict[str, Tensor] = {}

    def add(self, inputs: Mapping[str, Any]) -> None:
        for name, value in inputs.items():
            for x in tree_leaves(value):
                if isinstance(x, Tensor) and x.is_floating_point():
                    sums = _folded(x)
                    total = self._total.get(name)
                    self._total[name] = sums if total is None else total + sums.to(total.device)
        self._first = self._first or dict(self._total)

    def compare(self, peers: Peers, place: str) -> None:
        """Raise on every rank if any differs from rank 0.

        Ranks whose first pass had equal inputs must stay equal. Otherwise their encoders round differently.
        """
        local = [_on_host(self._first), _on_host(self._total)]
        (first, total), *others = peers.exchange(place, local)
        began_equal = all(_gap(first[name], other[name]) == 0 for other, _ in others for name in first)
        tolerance = _EXACT if began_equal else _ROUNDED
        for rank, (_, other) in enumerate(others, 1):
            for name in total:
                if _gap(total[name], other[name]) > tolerance:
                    raise Disagreement(
                        f"the ranks differed in {name} during the call (rank 0 and rank {rank}), so the "
                        "result mixes two pictures; a callback must make its changes on every rank"
                    )


def _on_host(sums: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: x.cpu().numpy() for name, x in sums.items()}


def _folded(x: Tensor) -> Tensor:
    flat = x.detach().flatten()
    return F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0, dtype=torch.float32)


def _gap(ours: Any, theirs: Any) -> float:
    """Return the relative distance between two sets of sums. A value that is not finite counts as zero."""
    ours, theirs = (np.nan_to_num(x, posinf=0, neginf=0).astype(float) for x in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
