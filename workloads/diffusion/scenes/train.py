"""This program trains `pixart_mini` and its decoder from scratch.

    shardsweep model=pixart_mini --cfg job --resolve > mini.yaml
    python -m workloads.diffusion.scenes.train mini.yaml

A latent is its scene drawn at 32 px, so there is no encoder to train, and the decoder learns to enlarge it.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn

from parallel.comm import Traffic
from workloads.config import ModelSpec
from workloads.diffusion.loading.shipped import FILE, FOLDER
from workloads.diffusion.loading.weights import build
from workloads.diffusion.scenes.draw import Scenes
from workloads.diffusion.text import stand_in_words
from workloads.runtime.tuning import Graphed, compiled

_WORDS = 16


def train_transformer(model: ModelSpec, scenes: Scenes, steps: int, batch: int, device: torch.device) -> Any:
    """Train the transformer.

    It predicts velocity: a model this small cannot predict noise closely enough for ten steps.
    """
    net = build(model.transformer).to(device)
    texts = [stand_in_words(prompt, _WORDS, net.config.caption_channels) for prompt in [*scenes.prompts, ""]]
    words, masks = (torch.stack([text[part][1] for text in texts]).to(device) for part in (0, 1))
    signal = build(model.scheduler).alphas_cumprod.to(device)
    if device.type == "cuda":
        for block in net.transformer_blocks:
            block.forward = compiled(block.forward)

    def loss() -> Tensor:
        chosen, (clean,) = scenes.sample(batch, net.config.sample_size)
        chosen = torch.where(torch.rand(batch, device=device) < 0.1, len(scenes.prompts), chosen)  # for CFG
        # Shapes and colours are settled while the noise is high, so those steps are drawn more often.
        t = (torch.rand(batch, device=device) ** 0.7 * (len(signal) - 1)).round().long()
        a, s = (x.sqrt().view(-1, 1, 1, 1) for x in (signal[t], 1 - signal[t]))
        noise = torch.randn_like(clean)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
            out = net(
                a * clean + s * noise,
                words[chosen],
                t,
                {"resolution": None, "aspect_ratio": None},
                encoder_attention_mask=masks[chosen],
            ).sample
        return F.mse_loss(out[:, : clean.shape[1]].float(), a * noise - s * clean)

    _fit(net, loss, steps, device)
    return net


def train_decoder(model: ModelSpec, scenes: Scenes, steps: int, batch: int, device: torch.device) -> Any:
    vae = build(model.vae).to(device)
    side = model.transformer["sample_size"]

    def loss() -> Tensor:
        _, (latent, picture) = scenes.sample(batch, side, 8 * side)
        # Sampled latents are a little off, so it learns to ignore that much.
        latent = latent + 0.06 * torch.rand(batch, 1, 1, 1, device=device) * torch.randn_like(latent)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
            out = vae.decode(latent / vae.config.scaling_factor).sample
        return F.smooth_l1_loss(out.float(), picture[:, :3], beta=0.1)

    _fit(vae, loss, steps, device)
    return vae


def _fit(net: nn.Module, loss: Callable[[], Tensor], steps: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    rate = torch.tensor(0.0, device=device)
    optimizer = torch.optim.AdamW(net.parameters(), rate, (0.9, 0.98), fused=True, capturable=on_gpu)

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        return value.detach()

    run = Graphed(step, Traffic()) if on_gpu else step
    for done in range(steps):
        rate.fill_(2e-3 * min((done + 1) / 200, 1, 2 * (1 - done / steps)))
        value = run()
        if done % math.ceil(steps / 10) == 0 or done == steps - 1:
            print(f"{type(net).__name__} step {done}: loss {float(value):.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=192)
    parser.add_argument("--out", type=Path, default=FOLDER)
    args = parser.parse_args()

    model = ModelSpec.of(yaml.safe_load(args.config.read_bytes())["model"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    scenes = Scenes(device)
    parts = {
        "vae": train_decoder(model, scenes, math.ceil(args.steps / 6), math.ceil(args.batch / 24), device),
        "transformer": train_transformer(model, scenes, args.steps, args.batch, device),
    }
    for part, net in parts.items():
        tensors = {
            name: parameter.detach().half().cpu().contiguous()
            for name, parameter in net.named_parameters()
            if not name.startswith(("encoder.", "quant_conv."))
        }
        (args.out / part).mkdir(parents=True, exist_ok=True)
        save_file(tensors, args.out / part / FILE, {"config": json.dumps(model[part])})


if __name__ == "__main__":
    main()
