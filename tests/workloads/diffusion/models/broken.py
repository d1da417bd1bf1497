"""Each adapter's twin, whose ranks attend to their own tokens only."""

from parallel.kernel import Kernel
from workloads.diffusion.models.dit import DiT
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.models.wan import Wan


def _without_exchange(adapter):
    class Broken(adapter):
        def attach(self, block, new_attention):
            super().attach(block, lambda: Kernel("flash"))

    return Broken


flux, sd3, wan, dit = map(_without_exchange, (Flux, SD3, Wan, DiT))
