"""Small pipelines of the models that have an adapter, and a call of each."""

import copy
from functools import cache, partial

import diffusers
import torch

from tests.workloads.diffusion.models import pipelines
from tests.workloads.diffusion.models.cases import LONG_PROMPT
from tests.workloads.diffusion.models.pipelines import HEADS, PROMPT, WIDTH, scrambled


def sigma():
    """It takes multiples of 8 pixels only, so for an odd number of tokens its VAE must shrink by 4."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKL(block_out_channels=[4] * 3, norm_num_groups=4, **blocks)
    return diffusers.PixArtSigmaPipeline(**pipelines.sigma().components | {"vae": vae})


def alpha():
    """With conditions on the size, which need a width that 3 divides."""
    sizes = {"cross_attention_dim": 48, "caption_channels": WIDTH, "sample_size": 128, "out_channels": 8}
    net = diffusers.PixArtTransformer2DModel(4, 12, num_layers=2, **sizes)
    return diffusers.PixArtAlphaPipeline(**sigma().components | {"transformer": scrambled(net)})


def wide_heads():
    """Its text is short enough to be folded into the projections."""
    sizes = {"cross_attention_dim": 128, "caption_channels": WIDTH, "sample_size": 32, "out_channels": 8}
    net = diffusers.PixArtTransformer2DModel(4, 32, num_layers=1, **sizes)
    return diffusers.PixArtSigmaPipeline(**sigma().components | {"transformer": scrambled(net)})


def wan22_5b():
    """From a picture, whose tokens have a timestep of their own."""
    return diffusers.WanImageToVideoPipeline(**pipelines.wan().components, expand_timesteps=True)


def qwen(by_plan=False, **config):
    kind = diffusers.QwenImageTransformer2DModel
    net = (type(kind.__name__, (kind,), {}) if by_plan else kind)(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=16,
        axes_dims_rope=(2, 2, 4),
        **HEADS | config,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.QwenImagePipeline(scheduler, None, None, None, scrambled(net))


def longcat():
    """No built-in model has its transformer."""
    sizes = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": (2, 2, 4)}
    net = scrambled(diffusers.LongCatImageTransformer2DModel(**sizes, **HEADS))
    pipe = diffusers.LongCatImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 4, net)
    pipe._encode_prompt = lambda prompts: seeded(1, len(prompts[0]), 16)  # in place of a text encoder
    return pipe


BUILDERS = {
    "longcat": longcat,
    "pixart": alpha,
    "sigma": sigma,
    "wide heads": wide_heads,
    "dit": pipelines.dit,
    "flux": partial(pipelines.flux, True),
    "schnell": partial(pipelines.flux, False),
    "sd3": partial(pipelines.sd3, False),
    "sd35": partial(pipelines.sd3, True),
    "wan": pipelines.wan,
    "wan22": pipelines.wan22,
    "wan22_5b": wan22_5b,
    "wan i2v": pipelines.wan_from_a_picture,
    "qwen": qwen,
    "qwen 2511": partial(qwen, zero_cond_t=True),
    "planned qwen": partial(qwen, by_plan=True),
    "flux2": partial(pipelines.flux2, klein=True),
    "z_image": pipelines.z_image,
    "hunyuan": pipelines.hunyuan,
}


@cache
def _built(model):
    torch.manual_seed(0)
    pipe = BUILDERS[model]()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def build_all():
    for model in BUILDERS:
        _built(model)


def fresh(model, *also_copied):
    pipe = copy.copy(_built(model))
    for name in ("transformer", "transformer_2", "scheduler", *also_copied):
        if getattr(pipe, name, None) is not None:
            setattr(pipe, name, copy.deepcopy(getattr(pipe, name)))
    return pipe


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def generate(pipe, rows=5, columns=3, **changes):
    """By default 15 tokens, which no degree divides."""
    kind = type(pipe).__name__
    call = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(1), "output_type": "latent"}
    side = (
        16
        if kind.startswith(("Wan", "Qwen", "Hunyuan", "LongCat"))
        else 8
        if kind.startswith("PixArt")
        else 4
    )
    text = {"prompt": PROMPT, "negative_prompt": "fox", "max_sequence_length": 7}
    call |= {"height": rows * side, "width": columns * side}
    if kind.startswith("DiT"):
        call = {k: call[k] for k in ("num_inference_steps", "generator")} | {"output_type": "pt"}
        call |= {"class_labels": [3, 7]}
    elif kind.startswith("Qwen"):
        call |= {
            "prompt_embeds": seeded(2, 9, 16),
            "prompt_embeds_mask": torch.arange(9) < torch.tensor([[2], [7]]),
            "negative_prompt_embeds": seeded(2, 3, 16),  # fewer tokens than ranks
            "negative_prompt_embeds_mask": torch.ones(2, 3, dtype=torch.bool),
        }
    elif kind.startswith("LongCat"):
        call |= {"prompt": "a red fox", "negative_prompt": "fox", "enable_prompt_rewrite": False}
    elif kind.startswith("PixArt"):
        call |= text | {"max_sequence_length": 40, "use_resolution_binning": False, "clean_caption": False}
    elif kind.startswith("Flux2"):
        call |= {"prompt": PROMPT, "max_sequence_length": 7}
    elif kind.startswith("ZImage"):
        call |= {"prompt": [LONG_PROMPT, "a"], "negative_prompt": ["fox", ""]}
    elif kind.startswith("Hunyuan"):
        call |= {"prompt": [LONG_PROMPT, "a"], "num_frames": 9, "max_sequence_length": 64}
    elif kind.startswith("WanImage"):
        # Given text, this pipeline needs ftfy.
        words = seeded(1, 512 if pipe.image_encoder else 7, WIDTH)  # the picture precedes the last 512
        call |= {"prompt_embeds": words, "negative_prompt_embeds": -words}
        call |= {"num_frames": 9, "image": seeded(1, 3, rows * side, columns * side).sigmoid()}
    else:
        call |= text | ({"num_frames": 9} if kind.startswith("Wan") else {})
    return pipe(**call | changes)[0]
