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


def two_whole_passes():
    return pipelines.wan_from_a_picture()


def without_adapter():
    pipe = pipelines.wan()
    pipe.transformer.__class__ = type("Mine", (type(pipe.transformer),), {})
    return pipe


def image_to_image(device, dtype):
    parts = pipelines.flux(dev=True).components
    return diffusers.FluxImg2ImgPipeline(**parts).to(device, dtype)


def image_to_video():
    """Like Wan2.2's, it has no image encoder, so its transformer has an adapter."""
    sizes = {"num_layers": 4, "in_channels": 36, "text_dim": pipelines.WIDTH, "ffn_dim": 48}
    net = pipelines.scrambled(diffusers.WanTransformer3DModel(**sizes, **pipelines.HEADS))
    parts = pipelines.wan().components | {"transformer": net}
    return diffusers.WanImageToVideoPipeline(**parts)


def by_its_plan():
    """LTX-Video's image-to-video pipeline, whose transformer has only diffusers' plan."""
    sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": 32}
    net = diffusers.LTXVideoTransformer3DModel(num_layers=2, **sizes, **pipelines.HEADS)
    half = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    decoder = {f"decoder_{name}": value for name, value in half.items()}
    vae = diffusers.AutoencoderKLLTXVideo(latent_channels=8, patch_size=1, **half, **decoder)
    return diffusers.LTXImageToVideoPipeline(
        transformer=pipelines.scrambled(net),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        **pipelines.text_parts(pipelines.t5()),
    )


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
