"""What the planner reads from a model's configs, against the modules that diffusers builds from them."""

import pytest
import torch
from torch import nn

from tests.support import ROOT
from tests.workloads.diffusion.models.local import config_of
from workloads.config import ModelSpec
from workloads.diffusion.geometry import geometry_of, latent_frames, token_grid
from workloads.diffusion.loading.weights import build
from workloads.spec import locate

MINIS = sorted(path.stem for path in (ROOT / "conf/model").glob("*_mini.yaml"))
HALVINGS = "model.vae.temperal_downsample"
CHANGED = [
    "wan_mini model.transformer.patch_size=[1,4,4] model.transformer.ffn_dim=64",
    f"wan22_5b_mini {HALVINGS}=[false,true] +model.vae.dim_mult=[1,2,2]",
    f"qwen_image_mini {HALVINGS}=[false,true] +model.vae.dim_mult=[1,2,2] model.transformer.num_layers=3",
    "flux2_mini model.transformer.mlp_ratio=1.5 model.transformer.num_attention_heads=4",
    "hunyuan_video_mini model.transformer.patch_size=4 model.transformer.mlp_ratio=2.0",
    "hunyuan_video_mini model.vae.spatial_compression_ratio=4",
    "z_image_mini model.transformer.dim=96 model.transformer.n_heads=4 model.transformer.n_refiner_layers=1",
]


@pytest.mark.parametrize("overrides", MINIS + CHANGED)
@torch.no_grad()
def test_a_geometry_is_what_diffusers_builds(overrides):
    config = config_of(*f"model={overrides}".split(), "workload.height=32", "workload.width=64")
    model = ModelSpec.of(config["model"])
    sizes, frames = geometry_of(model), config["workload"]["frames"]
    with torch.device("meta"):
        net = build(model.transformer)
    blocks = locate(model.adapter).blocks_of(net)
    attention = next(layer for layer in blocks[0].modules() if hasattr(layer, "heads"))
    inputs = {layer.in_features for layer in blocks[0].modules() if isinstance(layer, nn.Linear)}
    assert (sizes.blocks, sizes.heads, sizes.width) == (
        len(blocks),
        attention.heads,
        attention.to_q.in_features,
    )
    assert sizes.mlp_width in inputs - {sizes.width}

    vae = build(model.vae)
    takes_frames = any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    latent = vae.encode(torch.zeros(1, 3, *[frames or 1] * takes_frames, 32, 64)).latent_dist.mean[0]
    rows, columns = token_grid(config)
    assert latent[0].numel() == rows * columns * sizes.patch_side**2
    assert latent.shape[-1] == columns * sizes.patch_side
    assert latent_frames(config) == (latent.shape[1] if takes_frames else 1)

    # The layer that embeds a token takes all of its cells.
    embedders = (x for name, x in net.named_parameters() if "blocks" not in name and len(x) == sizes.width)
    assert len(latent) * sizes.patch_side**2 in {weight[0].numel() for weight in embedders}
