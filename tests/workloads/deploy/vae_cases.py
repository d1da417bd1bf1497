"""`vae=True`, held to the untouched pipeline with diffusers' own tiling."""

import copy

from shardsweep import parallelize
from tests.workloads.deploy.built import fresh, generate
from tests.workloads.deploy.parity import on_first_rank


def with_small_tiles(model):
    """Tiling itself is left off."""
    pipe = fresh(model)
    pipe.vae = copy.deepcopy(pipe.vae)
    pipe.vae.tile_sample_min_size, pipe.vae.tile_latent_min_size = 16, 8
    return pipe


def sizes(pipe):
    """Six tiles for the four ranks, then two, then one."""
    return [generate(pipe, *size, output_type="pt") for size in ((7, 5), (5, 3), (3, 3))]


def spread_decoding():
    def untouched():
        pipe = with_small_tiles("flux")
        pipe.vae.enable_tiling()
        return sizes(pipe)

    pipe = parallelize(with_small_tiles("flux"), ulysses=2, tensor=2, vae=True)
    return {"ours": sizes(pipe), "untouched": on_first_rank(untouched)}


CASES = {"spread decoding": spread_decoding}
