"""A user's factories."""

import diffusers
import torch

from tests.workloads.diffusion.models import pipelines


def video():
    pipe = pipelines.wan()
    for layer in pipe.vae.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.register_forward_pre_hook(_round_as_cudnn_would)
    return pipe


def _round_as_cudnn_would(_layer, inputs):
    """TF32 keeps 10 bits, as float16 does."""
    return (inputs[0].half().float(), *inputs[1:]) if torch.backends.cudnn.allow_tf32 else None


def two_passes():
    return pipelines.wan()


def without_adapter():
    pipe = pipelines.wan()
    pipe.transformer.__class__ = type("Mine", (type(pipe.transformer),), {})
    return pipe


def image_to_image(device, dtype):
    parts = pipelines.flux(dev=True).components
    return diffusers.FluxImg2ImgPipeline(**parts).to(device, dtype)


class _Weighed(diffusers.FluxPipeline):
    def to(self, *args, **kwargs):
        print(f"moved {sum(weight.nbytes for weight in self.transformer.parameters())} bytes", flush=True)
        return super().to(*args, **kwargs)


def to_quantize():
    pipe = pipelines.flux(dev=True)
    pipe.__class__ = _Weighed
    return pipe


def in_bfloat16():
    return pipelines.sigma().to(torch.bfloat16)


def raises():
    raise RuntimeError("no weights here")


def no_pipeline():
    return pipelines.image_vae()
