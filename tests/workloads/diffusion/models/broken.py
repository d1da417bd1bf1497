"""Each adapter's twin, whose ranks attend to their own tokens only, and adapters with other faults."""

from parallel.kernel import Kernel
from workloads.diffusion.models.dit import DiT
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.flux2 import Flux2
from workloads.diffusion.models.hunyuan_video import HunyuanVideo
from workloads.diffusion.models.qwen_image import QwenImage
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.models.wan import Wan
from workloads.diffusion.models.z_image import ZImage


def _without_exchange(adapter):
    class Broken(adapter):
        def attach(self, block, new_attention):
            super().attach(block, lambda **_: Kernel("flash"))

    return Broken


flux, sd3, wan, dit = map(_without_exchange, (Flux, SD3, Wan, DiT))
qwen, flux2, hunyuan, wan22, z_image = map(_without_exchange, (QwenImage, Flux2, HunyuanVideo, Wan, ZImage))


class Faint(Flux):
    """From the second step on, a hundredth of each rank's attention is to its own tokens only."""

    def attach(self, block, new_attention):
        whole, own, layout = new_attention(), Kernel("flash"), new_attention.__self__
        super().attach(block, lambda: lambda *qkv: whole(*qkv).lerp(own(*qkv), 0.01 * bool(layout.work.step)))


class NoTextNorm(QwenImage):
    def condition(self, prompt):
        return {"text": self.net.txt_in(prompt["words"])}


class NoMask(QwenImage):
    def text_mask(self, prompt):
        return None


class PlainGuidance(QwenImage):
    guide = Flux.guide


class NoForward(Flux):
    own_forward = Wan.own_forward
