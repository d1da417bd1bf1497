"""After the warm-up, the blocks run at every `interval`th step. The steps between reuse their residual."""

from torch import Tensor

from workloads.caching.cache import Skipping


class Interval(Skipping):
    def skips(self, before: Tensor, probed: Tensor) -> bool:
        since_warmup = self.step + 1 - self.keys.warmup_steps
        return since_warmup > 0 and since_warmup % self.keys.interval > 0
