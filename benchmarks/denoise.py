"""PixArt, Flux or Qwen-Image, beside diffusers and xfuser with the same weights, text and noise.

python -m benchmarks.denoise model=pixart workload.height=512,1024 --peers eager blocks graphs xfuser
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import FluxPipeline, PixArtAlphaPipeline, QwenImagePipeline, attention_backend
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import DEVICE
from workloads import memory
from workloads.config import PointConfig
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.loading.weights import build, random_weight
from workloads.diffusion.text import stand_in_texts, stand_in_words

RANDOM_WEIGHTS = "model.checkpoint=null", "model.trained=false", "workload.decode=false"
PEERS = {
    "eager": "diffusers, eager",
    "blocks": "diffusers, blocks compiled",
    "fused": "diffusers, fused QKV, cuDNN, blocks compiled",
    "graphs": "diffusers, fused QKV, compiled whole, CUDA graphs",
    "xfuser": "xfuser, eager",
    "xfuser-compiled": "xfuser, compiled",
}


def peer_call(ours: Adapter, peer: str, weights: dict[str, Tensor]) -> Callable[[], Tensor]:
    pipeline, text = like(ours, weights)
    net = pipeline.transformer
    if peer in ("fused", "graphs"):
        net.fuse_qkv_projections()  # Qwen-Image's attention cannot be fused, and is left as it is
    if peer in ("blocks", "fused"):
        for block in ours.blocks_of(net):
            block.compile(fullgraph=True, dynamic=False)
    elif peer == "graphs":
        net.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)
    elif peer.startswith("xfuser"):
        pipeline = _under_xfuser(pipeline, compile_it=peer == "xfuser-compiled")
    call = generation(ours, pipeline, text)
    return attention_backend("_native_cudnn")(call) if peer == "fused" and DEVICE.type == "cuda" else call


def like(ours: Adapter, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """diffusers' pipeline with our weights, and our text and guidance as its arguments.

    The first fills `weights`, and the others share them: a GPU holds Flux only twice.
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
    """The pipeline's call, from our noise to the final latent."""
    config, workload = ours.config, ours.config.workload
    packed = "PixArt" not in type(pipeline).__name__  # the others take and give tokens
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
    return lambda: ours.to_latent(call().images) if packed else call().images


def _under_xfuser(pipeline: Any, compile_it: bool) -> Any:
    """xfuser is no dependency of ours: `pip install xfuser` first."""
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
    """Each branch has a pass of its own, with no padding, so the pipeline drops these masks."""
    arguments: dict[str, Any] = {"true_cfg_scale": ours.config.workload.guidance}
    texts = stand_in_texts(ours.config, net.config.joint_attention_dim)
    for name, words in zip(("negative_prompt_embeds", "prompt_embeds"), texts, strict=True):
        arguments[name] = words[None].to(DEVICE, ours.dtype)
        arguments[f"{name}_mask"] = torch.ones(1, len(words), device=DEVICE)
    return QwenImagePipeline(scheduler, None, None, None, net), arguments


_PIPELINES = {
    "PixArtTransformer2DModel": _pixart,
    "FluxTransformer2DModel": _flux,
    "QwenImageTransformer2DModel": _qwen_image,
}


def measure(config: PointConfig[Any], peers: list[str]) -> None:
    ours, outputs = harness.build(config), {}
    weights: dict[str, Tensor] = {}
    calls = {PEERS[peer]: peer_call(ours.model, peer, weights) for peer in peers}

    def keep(name: str) -> None:
        outputs[name] = calls[name]().float()

    seconds = harness.race({"shardsweep": ours.run} | {name: partial(keep, name) for name in calls}, config)
    mine = ours.result["output"].float()
    notes = {
        name: f"output {(mine - out).norm() / out.norm():.1e} from ours" for name, out in outputs.items()
    }
    columns = ours.columns([seconds["shardsweep"]])
    notes["shardsweep"] = f"{columns['tflops']:.0f} TFLOP/s, {columns['attention_backend']} attention"
    harness.show(f"{config.model.name}, {config.workload.height} px", seconds, notes)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=["blocks"])
    args = parser.parse_args()
    for config in harness.configs("model=pixart", "warmup_runs=2", *args.overrides, *RANDOM_WEIGHTS):
        measure(config, args.peers)
        torch.compiler.reset()
        memory.release()


if __name__ == "__main__":
    main()
