"""Times PixArt's denoising under xDiT. It takes xDiT's own flags, and knows nothing of shardsweep:

    torchrun --nproc_per_node=2 pixart.py --model PixArt-alpha/PixArt-XL-2-1024-MS --ulysses_degree 2

`--model random` builds the same architecture with random weights, and downloads nothing.
"""

import statistics
import time

import diffusers
import torch
import torch.distributed as dist
from xfuser import xFuserArgs, xFuserPixArtAlphaPipeline
from xfuser.config import FlexibleArgumentParser
from xfuser.core.distributed import get_runtime_state, get_world_group

DTYPE = torch.float16


def load(model: str) -> diffusers.PixArtAlphaPipeline:
    """Load the pipeline without its text encoder, which is not timed."""
    no_text = {"text_encoder": None, "tokenizer": None}
    if model != "random":
        return diffusers.PixArtAlphaPipeline.from_pretrained(model, torch_dtype=DTYPE, **no_text)
    torch.manual_seed(0)
    transformer = diffusers.PixArtTransformer2DModel(caption_channels=4096)  # the defaults are XL-2-1024-MS
    vae = diffusers.AutoencoderKL(  # never run: the pipeline only reads its scale of 8
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtAlphaPipeline(
        transformer=transformer.eval(), vae=vae, scheduler=scheduler, **no_text
    )


def main() -> None:
    parser = xFuserArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    engine, inputs = xFuserArgs.from_cli_args(args).create_config()
    device = torch.device("cuda", get_world_group().local_rank)
    pipeline = load(args.model).to(device, DTYPE)
    pipeline.set_progress_bar_config(disable=True)
    pipeline = xFuserPixArtAlphaPipeline(pipeline, engine)

    text = torch.randn(2, 1, 120, 4096, generator=torch.Generator().manual_seed(0)).to(device, DTYPE)
    mask = torch.ones(1, 120, dtype=torch.long, device=device)

    def generate() -> float:
        dist.barrier()
        start = time.perf_counter()
        pipeline(
            prompt_embeds=text[0],
            prompt_attention_mask=mask,
            negative_prompt=None,
            negative_prompt_embeds=text[1],
            negative_prompt_attention_mask=mask,
            height=inputs.height,
            width=inputs.width,
            num_inference_steps=inputs.num_inference_steps,
            guidance_scale=args.guidance_scale,
            use_resolution_binning=False,
            output_type="latent",
            generator=torch.Generator(device).manual_seed(inputs.seed),
        )
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    generate()
    torch.cuda.reset_peak_memory_stats(device)
    latency = statistics.median(generate() for _ in range(args.repeats))
    print(f"denoising took {latency:.6f} s, with a peak of {torch.cuda.max_memory_allocated(device)} bytes")
    get_runtime_state().destroy_distributed_env()


if __name__ == "__main__":
    main()
