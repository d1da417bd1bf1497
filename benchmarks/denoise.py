"""This benchmark times our denoising loop beside diffusers and xfuser, with the same weights and inputs.

python -m benchmarks.denoise model=pixart workload.height=512,1024 --peers eager blocks graphs xfuser
python -m benchmarks.denoise model=flux --also cache=taylor quantize=fp8 --peers blocks fused
python -m benchmarks.denoise model=wan workload.steps=2 --also quantize=fp8_attention --peers flash3
python -m benchmarks.denoise model=flux offload=0.5 --peers fused-offload

Settings of ours that follow one another share their weights where they can, so put FP8 last.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers import (
    FluxPipeline,
    HunyuanVideoPipeline,
    PixArtAlphaPipeline,
    QwenImagePipeline,
    WanPipeline,
    attention_backend,
)
from diffusers.models import attention_dispatch
from diffusers.models.attention import AttentionMixin
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import DEVICE
from workloads import memory
from workloads.base import Shelf
from workloads.config import PointConfig
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.loading.weights import build, random_weight
from workloads.diffusion.text import stand_in_texts, stand_in_words
from workloads.diffusion.workload import Diffusion

RANDOM_WEIGHTS = "model.checkpoint=null", "model.trained=false", "workload.decode=false"
_KEY = re.compile(r" (?=\S+=)")  # a value may have spaces
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
PEERS = {
    "eager": "diffusers, eager",
    "blocks": "diffusers, blocks compiled",
    "fused": "diffusers, fused QKV, cuDNN, blocks compiled",
    "flash3": "diffusers, fused QKV, FlashAttention-3, blocks compiled",
    "fused-offload": "as fused, with group offloading of each block on a stream",
    "flash3-offload": "as flash3, with group offloading of each block on a stream",
    "graphs": "diffusers, fused QKV, compiled whole, CUDA graphs",
    "torchao-row": "as fused, with torchao's FP8 scaled by row",
    "torchao-tensor": "as fused, with torchao's FP8 scaled by tensor",
    "xfuser": "xfuser, eager",
    "xfuser-compiled": "xfuser, compiled",
}


def peer_call(ours: Adapter, peer: str, weights: dict[str, Tensor]) -> Callable[[], Tensor]:
    pipeline, text = like(ours, weights)
    net = pipeline.transformer
    fused = peer.startswith(("fused", "flash3", "torchao"))
    if (fused or peer == "graphs") and isinstance(net, AttentionMixin):
        net.fuse_qkv_projections()  # Qwen-Image's attention cannot be fused, and is left as it is
    if peer.startswith("torchao"):
        _under_torchao(ours.blocks_of(net), by_row=peer == "torchao-row")
    if "offload" in peer:
        _under_group_offloading(net, ours.blocks_of(net))
    elif fused or peer == "blocks":
        for block in ours.blocks_of(net):
            block.compile(fullgraph=True, dynamic=False)
    elif peer == "graphs":
        net.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)
    elif peer.startswith("xfuser"):
        pipeline = _under_xfuser(pipeline, compile_it=peer == "xfuser-compiled")
    call = generation(ours, pipeline, text)
    if peer.startswith("flash3"):
        return _under_flash3(call)
    return attention_backend("_native_cudnn")(call) if fused and DEVICE.type == "cuda" else call


def _under_group_offloading(net: Any, blocks: list[Any]) -> None:
    """Offload every block with diffusers' hooks, which stay out of the compiled code."""
    for attention in net.modules():
        for fused, parts in _FUSED.items():
            for part in parts if hasattr(attention, fused) else ():
                setattr(attention, part, None)  # diffusers keeps the unfused layers, and would copy them too
    for block in blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
    net.enable_group_offload(DEVICE, num_blocks_per_group=1, use_stream=True, record_stream=True)
    # The layers outside the blocks stay on the GPU. diffusers would move them unpinned, in every pass.
    rest = net._diffusers_hook.get_hook("group_offloading").group
    rest.onload_()
    rest.modules, rest.parameters, rest.buffers = [], [], []


def _under_flash3(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Use the makers' `flash_attn_interface`, or else the ready-built wheel `fa3-fwd` in its place."""
    if attention_dispatch.flash_attn_3_func is None:
        from fa3_fwd_interface import flash_attn_func

        attention_dispatch.flash_attn_3_func = flash_attn_func
        attention_dispatch._CAN_USE_FLASH_ATTN_3 = True
    return attention_backend("_flash_3")(call)


def like(ours: Adapter, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """Return diffusers' pipeline with our weights, and our text and guidance as its arguments.

    The first peer fills `weights` and the others share them, because a GPU holds Flux only twice.
    """
    model = ours.config.model
    with init_empty_weights(include_buffers=False):
        net = build(model.transformer).eval()
    for name, empty in net.named_parameters():
        if name not in weights:
            weights[name] = random_weight(name, empty.shape, DEVICE).to(ours.dtype)
    net.load_state_dict(weights, assign=True)
    net.to(DEVICE)
    pipeline, text = _PIPELINES[type(net).__name__](ours, net, build(model.scheduler))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, text


def generation(ours: Adapter, pipeline: Any, text: dict[str, Any]) -> Callable[[], Tensor]:
    """Return a function that calls the pipeline on our noise, and gives the final latent."""
    config, workload = ours.config, ours.config.workload
    packed = ours.takes_tokens
    noise = ours.noise(torch.Generator().manual_seed(config.seed), 1).to(DEVICE)
    call = partial(
        pipeline,
        **text,
        latents=ours.to_tokens(noise) if packed else noise,
        height=workload.height,
        width=workload.width,
        num_inference_steps=workload.steps,
        output_type="latent",
    )
    return lambda: ours.to_latent(call()[0]) if packed else call()[0]


def _under_torchao(blocks: list[Any], by_row: bool) -> None:
    """Quantize the blocks with torchao, without its compiler settings, which would take many minutes."""
    from torchao import quantization

    scales = quantization.PerRow() if by_row else quantization.PerTensor()
    recipe = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=scales, set_inductor_config=False
    )
    for block in blocks:
        quantization.quantize_(block, recipe)


def _under_xfuser(pipeline: Any, compile_it: bool) -> Any:
    """Wrap the pipeline in xfuser's. That is no dependency of ours, so `pip install xfuser` first."""
    import xfuser
    from xfuser.core.distributed import init_distributed_environment

    init_distributed_environment(local_rank=0)
    engine, _ = xfuser.xFuserArgs(model="random", use_torch_compile=compile_it).create_config()
    return getattr(xfuser, f"xFuser{type(pipeline).__name__}")(pipeline, engine)


def _pixart(ours: Adapter, net: Any, scheduler: Any) -> tuple[Any, dict[str, Any]]:
    workload = ours.config.workload
    words, mask = stand_in_words(workload.prompt, workload.text_tokens, net.config.caption_channels)
    words, mask = words.to(DEVICE, ours.dtype), mask.to(DEVICE)
    return PixArtAlphaPipeline(None, None, None, net, scheduler), {
        "prompt_embeds": words[1:],
        "prompt_attention_mask": mask[1:],
        "negative_prompt": None,
        "negative_prompt_embeds": words[:1],
        "negative_prompt_attention_mask": mask[:1],
        "use_resolution_binning": False,
        "guidance_scale": workload.guidance,
    }


def _flux(ours: Adapter, net: Any, scheduler: Any) -> tuple[Any, dict[str, Any]]:
    text = {name: both[1:].to(DEVICE, ours.dtype) for name, both in ours.stand_in(ours.config).items()}
    pipeline = FluxPipeline(scheduler, None, None, None, None, None, net)
    return pipeline, {
        "prompt_embeds": text["words"],
        "pooled_prompt_embeds": text["pooled"],
        "guidance_scale": ours.config.workload.guidance,
    }


def _qwen_image(ours: Adapter, net: Any, scheduler: Any) -> tuple[Any, dict[str, Any]]:
    """Build the pipeline. It makes an unpadded pass for each branch, and so drops these masks."""
    arguments: dict[str, Any] = {"true_cfg_scale": ours.config.workload.guidance}
    texts = stand_in_texts(ours.config, net.config.joint_attention_dim)
    for name, words in zip(("negative_prompt_embeds", "prompt_embeds"), texts, strict=True):
        arguments[name] = words[None].to(DEVICE, ours.dtype)
        arguments[f"{name}_mask"] = torch.ones(1, len(words), device=DEVICE)
    return QwenImagePipeline(scheduler, None, None, None, net), arguments


def _wan(ours: Adapter, net: Any, scheduler: Any) -> tuple[Any, dict[str, Any]]:
    words, workload = ours.stand_in(ours.config)["words"].to(DEVICE, ours.dtype), ours.config.workload
    return WanPipeline(None, None, None, scheduler, net), {
        "prompt_embeds": words[1:],
        "negative_prompt_embeds": words[:1],
        "guidance_scale": workload.guidance,
        "num_frames": workload.frames,
    }


def _hunyuan_video(ours: Adapter, net: Any, scheduler: Any) -> tuple[Any, dict[str, Any]]:
    """Build the pipeline. Its text is padded and masked, as its encoder leaves it."""
    text, workload = ours.stand_in(ours.config), ours.config.workload
    words = text["words"].to(DEVICE, ours.dtype)
    places = torch.arange(workload.text_tokens, device=DEVICE)[None]
    return HunyuanVideoPipeline(None, None, net, None, scheduler, None, None), {
        "prompt_embeds": F.pad(words, (0, 0, 0, workload.text_tokens - words.shape[1])),
        "prompt_attention_mask": places < words.shape[1],
        "pooled_prompt_embeds": text["pooled"].to(DEVICE, ours.dtype),
        "guidance_scale": workload.guidance,
        "num_frames": workload.frames,
    }


_PIPELINES = {
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "WanTransformer3DModel": _wan,
    "PixArtTransformer2DModel": _pixart,
    "FluxTransformer2DModel": _flux,
    "QwenImageTransformer2DModel": _qwen_image,
}


def measure(configs: dict[str, PointConfig[Any]], peers: list[str]) -> None:
    """Time each config and each peer. The peers follow the first config, and all are compared with it."""
    shelf, config = Shelf(), next(iter(configs.values()))
    workloads = {name: harness.build(setting, shelf) for name, setting in configs.items()}
    model = next(iter(workloads.values())).model
    weights: dict[str, Tensor] = {}
    calls: dict[str, Callable[[], Tensor]] = {
        name: partial(_output, workload) for name, workload in workloads.items()
    }
    calls |= {PEERS[peer]: peer_call(model, peer, weights) for peer in peers}
    outputs = {}

    def keep(name: str) -> None:
        outputs[name] = calls[name]().float()

    seconds = harness.race({name: partial(keep, name) for name in calls}, config)
    first = next(iter(outputs.values()))
    notes = {name: f"output {(out - first).norm() / first.norm():.1e} away" for name, out in outputs.items()}
    for name, workload in workloads.items():
        row = workload.columns([seconds[name]])
        notes[name] += f", {row['tflops']:.0f} TFLOP/s, {row['attention_backend']} attention"
        notes[name] += f", {row['blocks_run']:.1%} of the blocks, {workload.weight_bytes / 1e9:.1f} GB"
    harness.show(f"{config.model.name}, {config.workload.height} px", seconds, notes)


def _output(workload: Diffusion) -> Tensor:
    if not (workload.graphed and workload.result):  # others share its blocks, but a graph needs them no more
        workload.denoiser.attach()
    workload.run()
    return workload.result["output"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=["blocks"])
    parser.add_argument("--also", nargs="+", default=[], metavar="KEYS", help="ours again, with these too")
    args = parser.parse_args()
    given = "model=pixart", "warmup_runs=2", *args.overrides, *RANDOM_WEIGHTS
    sweeps = {"shardsweep": harness.configs(*given)}
    sweeps |= {f"shardsweep {more}": harness.configs(*given, *_KEY.split(more)) for more in args.also}
    for configs in zip(*sweeps.values(), strict=True):
        measure(dict(zip(sweeps, configs, strict=True)), args.peers)
        torch.compiler.reset()
        memory.release()


if __name__ == "__main__":
    main()
