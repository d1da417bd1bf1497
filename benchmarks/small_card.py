"""This benchmark runs a whole Wan2.2 pipeline, from prompt to frames, within the memory of a small GPU.

python -m benchmarks.small_card --gb 24 --offload 1 workload.frames=33 workload.steps=2

The text encoder, both transformers and the VAE have their published sizes, and random weights. torch's
allocator is capped, so the call fails if the pipeline does not fit.
"""

import time
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from diffusers import WanPipeline

import shardsweep
from benchmarks import harness
from benchmarks.harness import DEVICE
from workloads import memory
from workloads.diffusion.loading.weights import build, random_weight
from workloads.pipeline.stopwatch import Stopwatch

_UMT5_XXL: dict[str, Any] = {
    "vocab_size": 256384,
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
}


def _filled(module: Any, dtype: torch.dtype) -> Any:
    """Give an empty module random weights on the CPU, where `from_pretrained` would leave them."""
    shapes = {name: weight.shape for name, weight in module.named_parameters(remove_duplicate=False)}
    values = {name: random_weight(name, shape, DEVICE).to(dtype).cpu() for name, shape in shapes.items()}
    module.load_state_dict(values, assign=True, strict=False)
    return module.eval()


def _pipeline(model: Any, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False):
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**_UMT5_XXL))
        first, second, vae = build(model.transformer), build(model.transformer), build(model.vae)
    encoder = _filled(encoder, dtype)
    encoder.tie_weights()
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁")]
    return WanPipeline(
        transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        encoder,
        _filled(vae, torch.float32),
        build(model.scheduler),
        _filled(first, dtype),
        _filled(second, dtype),
        **model.pipeline,
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--gb", type=float, default=24, help="the memory of the GPU")
    parser.add_argument("--offload", type=float, default=1)
    args = parser.parse_args()
    (config,) = harness.configs("model=wan22", *args.overrides)
    pipe, workload = _pipeline(config.model, getattr(torch, config.dtype)), config.workload
    pipe.set_progress_bar_config(disable=True)
    pipe.vae.enable_tiling()  # at 720p, the VAE alone would need more than 24 GB

    memory.collect()
    allowed = args.gb * 1e9 - (memory.device_bytes(DEVICE) or 0)  # the CUDA context has taken the rest
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    shardsweep.parallelize(pipe, offload=args.offload, compile=True).to(DEVICE)
    stopwatch = Stopwatch(DEVICE)
    stopwatch.watch_module("text encoder", pipe.text_encoder)
    pipe.vae.decode = stopwatch.watched("VAE", pipe.vae.decode)
    sizes = {"height": workload.height, "width": workload.width, "num_frames": workload.frames}
    for call in ("first", "second"):
        stopwatch.new_run()
        memory.reset_peak(DEVICE)
        start = time.perf_counter()
        pipe("a fox", "", **sizes, num_inference_steps=workload.steps, guidance_scale=workload.guidance)
        parts = [f"{part} {stopwatch.seconds(part, 1)[0]:.2f} s" for part in ("text encoder", "VAE")]
        print(
            f"The {call} call took {time.perf_counter() - start:.1f} s ({', '.join(parts)}) on "
            f"{torch.cuda.get_device_name()}. Its peak was {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, "
            f"and {(memory.device_bytes(DEVICE) or 0) / 1e9:.1f} GB is in use."
        )


if __name__ == "__main__":
    main()
