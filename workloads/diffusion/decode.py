"""From the final latent to pictures on disk, apart from the timed runs."""

import time
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from results.store.records import Cell
from workloads.base import Rank
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.loading import weights

_TILE = 1024  # pixels: a larger picture is decoded in overlapping tiles of this size


@torch.no_grad()
def decode(model: Adapter, latent: Tensor, rank: Rank) -> dict[str, Cell]:
    """Decode every sample on this rank, and save it in the point's folder."""
    # These VAEs overflow in float16.
    dtype = torch.float32 if model.float32_vae or rank.dtype == torch.float16 else rank.dtype
    vae = weights.load_vae(model.config.model, rank.device, dtype)
    samples = latent.to(rank.device, dtype).split(1)
    if model.config.warmup_runs:
        model.decode(vae, samples[0], _TILE)

    pictures, seconds = [], 0.0
    for number, sample in enumerate(samples):
        start = _now(rank.device)
        pixels = model.decode(vae, sample, _TILE)[0]
        seconds += _now(rank.device) - start
        pictures.append(_save(pixels, rank.directory, f"-{number}" if number else ""))
    return {"decode_s": seconds, "image": pictures[0].relative_to(rank.directory.parents[1]).as_posix()}


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _save(pixels: Tensor, folder: Path, suffix: str) -> Path:
    """Save pixels as PNG files.

    `pixels` is [channel, row, column] or [channel, frame, row, column]. Returns the middle frame.
    """
    levels = ((pixels.float().nan_to_num() / 2 + 0.5).clamp(0, 1) * 255).round().byte().movedim(0, -1).cpu()
    if levels.ndim == 3:
        frames = {folder / f"image{suffix}.png": levels}
    else:
        frames = {folder / f"frames{suffix}" / f"{n:04}.png": frame for n, frame in enumerate(levels)}
    for path, frame in frames.items():
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(frame.numpy()).save(path)
    return list(frames)[len(frames) // 2]
