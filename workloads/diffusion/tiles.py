"""This module sets the size of a VAE's tiles, and lists the VAEs whose tiles can be spread over ranks."""

from functools import cache
from typing import Any

from workloads.diffusion import catalog
from workloads.spec import BadInput


@cache
def spreadable() -> dict[str, str]:
    """Return the classes of VAE whose tiles can be spread, each with the way that its tiles are set.

    Their decoders return one tensor, draw no noise, and carry nothing from one tile to the next.
    """
    kinds = {"AutoencoderDC": "by_stride"}  # no built-in model has it, but a pipeline may
    for model in catalog.full_size_models():
        if tiling := catalog.stated_facts(model).vae_tiling:
            kinds[model.vae["_class_name"]] = tiling
    return dict(sorted(kinds.items()))


def why_not_spread(*classes: str) -> str | None:
    """Return why a VAE cannot be spread, or None. `classes` names its class and its base classes."""
    if set(classes) & set(spreadable()):
        return None
    return f"decoding cannot be spread for {classes[0]}, only for {', '.join(spreadable())}"


def warnings(tiles: object, ranks: int) -> list[str]:
    """Return a warning if several ranks had only one tile to share."""
    if tiles == 1 and ranks > 1:
        return ["parallel.vae spread nothing, as the picture is one tile: set a smaller workload.vae_tile"]
    return []


def require_tile(pixels: int | None, scale: int) -> None:
    """Raise `BadInput` unless a quarter of a tile, its overlap, is whole latent cells of `scale` pixels."""
    if pixels is not None and (pixels < 1 or pixels % (4 * scale)):
        raise BadInput(f"workload.vae_tile={pixels} must be a positive multiple of {4 * scale} for this VAE")


def enable_tiling(vae: Any, pixels: int | None = None) -> None:
    """Turn on diffusers' tiling, with square tiles of `pixels`, or else with the VAE's default size."""
    vae.enable_tiling()
    if pixels is None:
        return
    if hasattr(vae, "tile_sample_stride_height"):
        require_tile(pixels, vae.spatial_compression_ratio)
        sides = {"tile_sample_min_height": pixels, "tile_sample_min_width": pixels}
        stride = pixels * 3 // 4
        vae.enable_tiling(**sides, tile_sample_stride_height=stride, tile_sample_stride_width=stride)
    elif hasattr(vae, "tile_latent_min_size") and "block_out_channels" in vae.config:
        scale = 2 ** (len(vae.config.block_out_channels) - 1)
        require_tile(pixels, scale)
        vae.tile_sample_min_size, vae.tile_latent_min_size = pixels, pixels // scale
    else:
        raise BadInput(f"workload.vae_tile cannot size the tiles of {type(vae).__name__}; do so in a factory")
