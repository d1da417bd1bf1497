"""This module runs PixArt through diffusers' pipeline in one process, without any code of `parallel`."""

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import PixArtAlphaPipeline

from workloads.diffusion.loading.weights import build, random_weight
from workloads.diffusion.text import stand_in_words


def randomise(net):
    cpu = torch.device("cpu")
    net.load_state_dict({name: random_weight(name, p.shape, cpu) for name, p in net.named_parameters()})
    return net.eval()


def call(pipeline, config, **text):
    workload = config["workload"]
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        **text,
        height=workload["height"],
        width=workload["width"],
        num_inference_steps=workload["steps"],
        guidance_scale=workload["guidance"],
        num_images_per_prompt=workload["batch_size"],
        generator=torch.Generator().manual_seed(config["seed"]),
        use_resolution_binning=False,
        output_type="latent",
    ).images


def simulate(config, device="cpu", dtype=torch.float32):
    """Return a point's final latent on random weights, with the stale activations that its layout has."""
    net = randomise(build(config["model"]["transformer"])).to(device, dtype)
    layout = config["parallel"]
    if layout["warmup_steps"]:
        for block in net.transformer_blocks:
            block.attn1.set_processor(StaleAttention(layout, config["workload"]["height"] // 16))
    pipeline = PixArtAlphaPipeline(None, None, None, net, build(config["model"]["scheduler"]))
    words, mask = stand_in_words(config["workload"]["prompt"], 16, net.config.caption_channels)
    words, mask = words.to(device, dtype), mask.to(device)
    return call(
        pipeline,
        config,
        negative_prompt=None,
        prompt_embeds=words[1:],
        prompt_attention_mask=mask[1:],
        negative_prompt_embeds=words[:1],
        negative_prompt_attention_mask=mask[:1],
    )


class StaleAttention:
    """StaleAttention imitates every rank and patch in one pass, since bands meet only in self-attention."""

    def __init__(self, layout, rows):
        self.layout, self.step, self.old = layout, 0, None
        bands = np.array_split(range(rows), layout["num_patches"] or layout["patch"])
        self.band_of_row = torch.tensor([number for number, band in enumerate(bands) for _ in band])

    def __call__(self, attn, hidden_states, **_):
        q, k, v = (
            layer(hidden_states).unflatten(-1, (attn.heads, -1)).transpose(1, 2)
            for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        band = self.band_of_row.repeat_interleave(q.shape[2] // len(self.band_of_row))
        warm = self.step < self.layout["warmup_steps"]
        fresh, out = torch.stack([k, v]), torch.empty_like(q)
        for current in band.unique():
            is_fresh = band <= current if self.layout["pipefusion"] > 1 else band == current
            seen = fresh if warm else torch.where(is_fresh[:, None], fresh, self.old)
            out[:, :, band == current] = F.scaled_dot_product_attention(q[:, :, band == current], *seen)
        if warm or self.layout["sync_mode"] != "no_sync":
            self.old = fresh
        self.step += 1
        return attn.to_out[0](out.transpose(1, 2).flatten(2))
