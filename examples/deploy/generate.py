"""A diffusers pipeline on all of torchrun's ranks. It needs no GPU and downloads nothing:

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/deploy/generate.py

For a real model, replace `small_flux()` with `FluxPipeline.from_pretrained(...)`, move it to
`f"cuda:{os.environ['LOCAL_RANK']}"`, and pass a prompt.
"""

import os

import diffusers
import torch

import shardsweep


def small_flux() -> diffusers.FluxPipeline:
    """Flux's architecture with random weights, and no text encoder or VAE."""
    torch.manual_seed(0)  # every rank needs the same weights
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=8,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=32,
        pooled_projection_dim=32,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, None, None, None, None, None, transformer.eval())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe: diffusers.FluxPipeline, height: int, width: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return pipe(
        prompt_embeds=torch.randn(1, 9, 32, generator=generator),
        pooled_prompt_embeds=torch.randn(1, 32, generator=generator),
        height=height,
        width=width,
        num_inference_steps=4,
        generator=generator,
        output_type="latent",
    ).images


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    pipe = shardsweep.parallelize(small_flux(), ulysses=ranks)
    for height, width in [(256, 256), (208, 144)]:
        latent = generate(pipe, height, width)  # every rank calls it, and gets the same result
        if rank == 0:
            expected = generate(small_flux(), height, width)
            error = (latent - expected).norm() / expected.norm()
            print(f"{height} × {width} on {ranks} ranks: {error:.1e} from the untouched pipeline")


if __name__ == "__main__":
    main()
