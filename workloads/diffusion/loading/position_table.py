"""This module loads only the middle of a table of positions, such as SD3's, which can be 0.9 GB whole."""

from functools import partial
from typing import Any

import torch
from diffusers.models.embeddings import get_2d_sincos_pos_embed_from_grid
from torch import Tensor

from workloads.diffusion import catalog
from workloads.diffusion.loading.lazy import Lazy
from workloads.spec import Config

NAME = "pos_embed.pos_embed"


def is_in(config: Config) -> bool:
    """Return whether a transformer with this config has a table of positions."""
    facts = catalog.facts_of_transformer(config["_class_name"])
    return facts.position_table and bool(config.get("pos_embed_max_size"))


def crop_on_demand(patch_embed: Any, stored: Lazy | None, device: torch.device) -> None:
    """Drop a `PatchEmbed`'s table. Each crop is read from `stored`, or without that, computed."""
    side, width = patch_embed.pos_embed_max_size, patch_embed.pos_embed.shape[-1]
    places = torch.arange(side) / (side / patch_embed.base_size) / patch_embed.interpolation_scale
    crop = partial(_read, stored, side, width) if stored else partial(_compute, places, width)

    def middle(count: int) -> slice:
        return slice((side - count) // 2, (side - count) // 2 + count)

    def cropped_pos_embed(height: int, width: int, patch: int = patch_embed.patch_size) -> Tensor:
        return crop(middle(height // patch), middle(width // patch)).to(device, torch.float32)[None]

    del patch_embed.pos_embed
    patch_embed.pos_embed = torch.empty(0)  # no buffer now; `forward` only asks whether there is one
    patch_embed.cropped_pos_embed = cropped_pos_embed


def _read(stored: Lazy, side: int, width: int, rows: slice, columns: slice) -> Tensor:
    band = stored.values(rows.start * side * width, rows.stop * side * width)
    return band.view(-1, side, width)[:, columns].flatten(0, 1)


def _compute(places: Tensor, width: int, rows: slice, columns: slice) -> Tensor:
    grid = torch.stack(torch.meshgrid(places[columns], places[rows], indexing="xy"))
    return get_2d_sincos_pos_embed_from_grid(width, grid, output_type="pt")
