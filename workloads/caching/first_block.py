"""This cache runs the first block at every step, and the others once its residual has changed by `threshold`.

The change is the mean absolute difference from the last step that ran in full, over that step's mean absolute
value, as in ParaAttention's First Block Cache.
"""

import torch
from torch import Tensor

from workloads.caching.cache import Skipping


class FirstBlock(Skipping):
    PROBES = 1

    def skips(self, before: Tensor, probed: Tensor) -> bool:
        residual = probed - before
        if self.step >= self.keys.warmup_steps and self._change(residual) < self.keys.threshold:
            return True
        self._last = residual
        return False

    def _change(self, residual: Tensor) -> float:
        """Measure the change over all ranks' tokens and samples. Ranks that disagreed would hang."""
        sums = torch.stack([x.abs().sum(dtype=torch.float32) for x in (residual - self._last, self._last)])
        mesh = self.mesh
        for group in (mesh.tensor, mesh.ulysses, mesh.ring, mesh.patch, mesh.cfg, mesh.data):
            group.all_reduce(sums)
        return float(sums[0] / sums[1])
