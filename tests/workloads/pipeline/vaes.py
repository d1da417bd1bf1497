"""A small VAE of each class that can be spread, and a workload that decodes with them all."""

import diffusers
import torch

from tests.workloads.diffusion.models.pipelines import image_vae, scrambled
from workloads.base import Workload
from workloads.diffusion import spread, tiles

TILE = 16
_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
_CAUSAL = {"base_dim": 4, "z_dim": 4, "dim_mult": [2, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
_WAN22 = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True}


def _hunyuan():
    return diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4,
        down_block_types=["HunyuanVideoDownBlock3D"] * 4,
        up_block_types=["HunyuanVideoUpBlock3D"] * 4,
        block_out_channels=[4] * 4,
        layers_per_block=1,
        norm_num_groups=2,
        spatial_compression_ratio=4,
    )


def _sana():
    halves = {
        "block_out_channels": [8, 8],
        "layers_per_block": [1, 1],
        "qkv_multiscales": [(), ()],
    }
    options = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    return diffusers.AutoencoderDC(latent_channels=4, **options)


# Each with the shape of its latent. No side is a multiple of the tiles' stride.
CASES = {
    "uneven": (image_vae, (1, 4, 15, 20)),
    "two tiles": (image_vae, (1, 4, 5, 11)),
    "one tile": (image_vae, (1, 4, 7, 8)),
    "a tile a sample": (image_vae, (4, 4, 7, 8)),
    "flux2": (
        lambda: diffusers.AutoencoderKLFlux2(
            block_out_channels=[8, 8], norm_num_groups=4, latent_channels=4, **_BLOCKS
        ),
        (2, 4, 9, 14),
    ),
    "sana": (_sana, (1, 4, 9, 14)),
    "wan": (lambda: diffusers.AutoencoderKLWan(**_CAUSAL, scale_factor_spatial=2), (1, 4, 3, 9, 14)),
    "wan22": (
        lambda: diffusers.AutoencoderKLWan(**_CAUSAL, **_WAN22, scale_factor_spatial=4),
        (1, 4, 3, 5, 7),
    ),
    "qwen": (lambda: diffusers.AutoencoderKLQwenImage(**_CAUSAL), (1, 4, 1, 9, 14)),
    "hunyuan": (_hunyuan, (1, 4, 6, 5, 4)),  # tiled in time too
}


def case(name):
    """The VAE, with diffusers' own tiling on, and a latent."""
    make, shape = CASES[name]
    torch.manual_seed(0)
    vae = scrambled(make())
    tiles.enable_tiling(vae, TILE)
    return vae, torch.randn(shape)


class Decodes(Workload):
    def run(self):
        self.pixels, self.cells = {}, {}
        for name in CASES:
            vae, latent = case(name)
            ran = []
            vae.decoder.conv_in.register_forward_hook(lambda *_, ran=ran: ran.append(1))
            decode = spread.spread(vae, self.rank.mesh)
            self.pixels[name] = vae.decode(latent, return_dict=False)[0]
            self.cells[f"{name} tiles"] = decode.tiles
            self.cells[f"{name} calls"] = " ".join(map(str, self.rank.gather(len(ran))))

    def outputs(self):
        return self.pixels | {"output": torch.cat([one.flatten() for one in self.pixels.values()])}

    def columns(self, latencies):
        return self.cells
