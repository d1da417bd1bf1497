"""PixArt on one device: shardsweep beside diffusers' own pipeline, with the same weights, text and noise.

python -m benchmarks.pixart --sizes 512 1024 --peers eager blocks graphs
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import PixArtAlphaPipeline
from safetensors.torch import load_file
from torch import Tensor

import results
from results.folder import SweepFolder
from workloads.diffusion.text import stand_in_words
from workloads.diffusion.weights import build, random_weight
from workloads.spec import Config

PEERS = {
    "eager": "diffusers, eager",
    "blocks": "diffusers, blocks compiled",
    "graphs": "diffusers, fused QKV, compiled whole with CUDA graphs",
}


def run_ours(out: Path, sizes: list[int], overrides: list[str]) -> SweepFolder:
    """Through the command line, as a user would."""
    heights = f"workload.height={','.join(map(str, sizes))}"
    arguments = ["-m", "model=pixart", "warmup_runs=2", heights, *overrides, f"out='{out}'"]
    subprocess.run([sys.executable, "-m", "launcher", *arguments], check=True, stdout=sys.stderr)
    return SweepFolder(out)


def diffusers_call(config: Config, peer: str, device: torch.device) -> Callable[[], Tensor]:
    model, workload, dtype = config["model"], config["workload"], getattr(torch, config["dtype"])
    with init_empty_weights(include_buffers=False):
        net = build(model["transformer"]).eval()
    weights = {name: random_weight(name, p.shape, device).to(dtype) for name, p in net.named_parameters()}
    net.load_state_dict(weights, assign=True)
    pipeline = PixArtAlphaPipeline(None, None, None, net.to(device), build(model["scheduler"]))
    pipeline.set_progress_bar_config(disable=True)

    torch.compiler.reset()
    if peer == "blocks":
        for block in net.transformer_blocks:
            block.compile(fullgraph=True, dynamic=False)
    elif peer == "graphs":
        net.fuse_qkv_projections()
        net.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)

    words, mask = stand_in_words(workload["prompt"], 120, net.config.caption_channels)
    words, mask = words.to(device, dtype), mask.to(device)
    shape = 1, net.config.in_channels, workload["height"] // 8, workload["width"] // 8
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(config["seed"]), dtype=dtype)
    arguments: dict[str, Any] = {
        "prompt_embeds": words[1:],
        "prompt_attention_mask": mask[1:],
        "negative_prompt": None,
        "negative_prompt_embeds": words[:1],
        "negative_prompt_attention_mask": mask[:1],
        "latents": noise.to(device),
        "height": workload["height"],
        "width": workload["width"],
        "num_inference_steps": workload["steps"],
        "guidance_scale": workload["guidance"],
        "use_resolution_binning": False,
        "output_type": "latent",
    }
    return lambda: pipeline(**arguments).images


def median_latency(call: Callable[[], Tensor], config: Config, device: torch.device) -> tuple[float, Tensor]:
    latencies = []
    for _ in range(config["warmup_runs"] + config["repeats"]):
        start = time.perf_counter()
        output = call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        latencies.append(time.perf_counter() - start)
    return statistics.median(latencies[config["warmup_runs"] :]), output.float().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="more keys for the sweep, such as model=pixart_mini")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024])
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=["blocks"])
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    with tempfile.TemporaryDirectory() as scratch:
        folder = run_ours(Path(scratch, "sweep"), args.sizes, args.overrides)
        for point, (_, row) in zip(folder.plan.points, results.load(folder.path).iterrows(), strict=True):
            ours = load_file(folder.output(point.id))["output"]
            print(f"{point.config['workload']['height']} px on {row['device']}, torch {torch.__version__}")
            print(f"  {'shardsweep':55} {row['latency_s']:.3f} s  {row['tflops']:.0f} TFLOP/s")
            for peer in args.peers:
                call = diffusers_call(point.config, peer, device)
                latency, theirs = median_latency(call, point.config, device)
                ratio, apart = latency / row["latency_s"], (ours - theirs).norm() / theirs.norm()
                print(f"  {PEERS[peer]:55} {latency:.3f} s  {ratio:.2f}× ours; outputs {apart:.1e} apart")


if __name__ == "__main__":
    main()
