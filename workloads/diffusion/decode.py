"""This module decodes final latents and saves them as PNG files, outside the timed runs."""

import time
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor

from results.store.records import Cell
from workloads.base import Rank
from workloads.diffusion.adapter import Adapter
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import weights
from workloads.diffusion.spread import spread

_TILE = 1024  # pixels: a larger picture is decoded in overlapping tiles of this size


class Decoder:
    """A Decoder saves latents as pictures in the point's folder, and numbers the samples as they come.

    Only rank 0 has one, except under `parallel.vae`, where every rank does.
    """

    def __init__(self, model: Adapter, rank: Rank) -> None:
        self._model, self._rank, self._samples = model, rank, count()
        # These VAEs overflow in float16.
        self._dtype = torch.float32 if model.float32_vae or rank.dtype == torch.float16 else rank.dtype
        self._vae = weights.load_vae(model.config.model, rank.device, self._dtype)
        self.weight_bytes = sum(weight.nbytes for weight in self._vae.parameters())
        self._shared = spread(self._vae, rank.mesh) if model.config.parallel.vae else None
        self._cold = bool(model.config.warmup_runs)

    @torch.no_grad()
    def __call__(self, latent: Tensor) -> dict[str, Cell]:
        """Decode and save every sample, and return their columns."""
        model, rank, vae, shared = self._model, self._rank, self._vae, self._shared
        ranks = rank.world_size if shared else 1
        tile = _tile(model.config, vae)
        batches = latent.to(rank.device, self._dtype).split(ranks)  # so one-tile pictures are spread too
        if self._cold:
            model.decode(vae, batches[0], tile)
            self._cold = False

        pictures: list[str] = []
        seconds, tiles = 0.0, 0
        for batch in batches:
            if ranks > 1:
                dist.barrier(rank.control)  # or the others would start while rank 0 saves
            start = _now(rank.device)
            samples = model.decode(vae, batch, tile)
            seconds += _now(rank.device) - start
            tiles += shared.tiles if shared else 0
            for pixels in samples if rank.index == 0 else ():
                pictures.append(
                    save_picture(pixels.float().movedim(0, -1) / 2 + 0.5, rank, next(self._samples))
                )
        columns: dict[str, Cell] = {"decode_s": seconds, "image": pictures[0] if pictures else None}
        return columns | {"vae_tiles": tiles} if shared else columns


def _tile(config: DiffusionConfig, vae: Any) -> int:
    """Return the side of a tile in pixels. Spread decoding keeps the VAE's default, as a pipeline does."""
    default = getattr(vae, "tile_sample_min_height", None) or config.model.vae.get("sample_size")
    return int(config.workload.vae_tile or (config.parallel.vae and default) or _TILE)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def save_picture(pixels: Tensor, rank: Rank, number: int) -> str:
    """Save sample `number`, and return the path within the sweep of its picture, or of its middle frame.

    `pixels` run from 0 to 1, and are [row, column, channel] or [frame, row, column, channel].
    """
    folder = rank.directory
    suffix = f"-{number}" if number else ""
    levels = (pixels.nan_to_num(0.5).clamp(0, 1) * 255).round().byte().cpu()
    if levels.ndim == 3:
        frames = {folder / f"image{suffix}.png": levels}
    else:
        frames = {folder / f"frames{suffix}" / f"{n:04}.png": frame for n, frame in enumerate(levels)}
    for path, frame in frames.items():
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(frame.squeeze(-1).numpy()).save(path)
    middle = list(frames)[len(frames) // 2]
    return middle.relative_to(folder.parents[1]).as_posix()
