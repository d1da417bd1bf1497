"""After its warm-up, this cache runs the blocks once in `interval` steps, and otherwise reuses their
residual.
"""

from torch import Tensor

from workloads.caching.cache import Skipping


class Interval(Skipping):
    def skips(self, before: Tensor, probed: Tensor) -> bool:
        since_warmup = self.step + 1 - self.keys.warmup_steps
        return since_warmup > 0 and since_warmup % self.keys.interval > 0
