"""`parallel.vae`, held to diffusers' own tiled decode."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from launcher.cli import main
from results.store.folder import SweepFolder
from tests.support import plan, rel_error, released_project
from tests.workloads.pipeline import vaes
from workloads.diffusion import spread, tiles
from workloads.diffusion.loading import weights
from workloads.registry import config_of
from workloads.spec import BadInput


@pytest.fixture(scope="module")
def decodes(sweep):
    return sweep.row(workload="decodes", n_gpus=3)


@pytest.mark.parametrize("name", vaes.CASES)
@torch.no_grad()
def test_three_ranks_give_the_tiled_decode_of_diffusers(name, sweep, decodes):
    assert decodes["status"] == "ok", decodes["reason"]  # and so all ranks have the same pixels
    vae, latent = vaes.case(name)
    ours = sweep.tensors(decodes)[name]
    assert rel_error(ours, vae.decode(latent).sample) < 1e-5
    if name not in ("one tile", "a tile a sample"):
        vae.disable_tiling()
        assert rel_error(ours, vae.decode(latent).sample) > 1e-2


def test_every_class_that_is_listed_is_tested():
    assert {type(make()).__name__ for make, _ in vaes.CASES.values()} == set(tiles.spreadable())


def test_each_tile_is_decoded_once(decodes):
    def calls(name):
        return sorted(map(int, decodes[f"{name} calls"].split()))

    assert sum(calls("uneven")) == decodes["uneven tiles"] == 12 and min(calls("uneven")) >= 3
    assert calls("two tiles") == [0, 1, 1]
    assert calls("a tile a sample") == [1, 1, 2]
    assert sum(calls("wan")) == 3 * decodes["wan tiles"] == 18 and min(calls("wan"))


def test_tiles_are_shared_by_their_size():
    sizes = [16, 16, 4, 16, 16, 4, 4, 4, 1]
    owners = spread.assign(sizes, 5)
    loads = [sum(size for size, owner in zip(sizes, owners, strict=True) if owner == n) for n in range(5)]
    assert sorted(loads) == [16, 16, 16, 16, 17]


def decoded_by_diffusers(sweep, row):
    (point,) = (one for one in SweepFolder(sweep.path).plan.points if one.id == row["point"])
    vae = weights.load_vae(config_of(point).model, torch.device("cpu"), torch.float32)
    latent = sweep.tensors(row)["output"]
    if isinstance(vae, diffusers.AutoencoderKLWan):
        vae.enable_tiling(64, 64, 48, 48)
        mean, std = (torch.tensor(vae.config[f"latents_{one}"]).view(-1, 1, 1, 1) for one in ("mean", "std"))
        latent = latent * std + mean
    else:
        vae.tile_sample_min_size, vae.tile_latent_min_size = 64, 8
    return (vae.tiled_decode(latent).sample.movedim(1, -1) / 2 + 0.5).clamp(0, 1).numpy() * 255


@pytest.mark.parametrize("parallel", ["ring", "pipefusion"])
def test_the_diffusion_workload_saves_every_sample(sweep, parallel):
    row = sweep.row(model="pixart_mini", parallel=parallel)
    assert row["vae_tiles"] == 4 * 6 and row["decode_s"] > 0 and row["baseline_psnr_db"] > 60
    assert sweep.row(point=row["baseline"])["parallel.vae"]
    for suffix, theirs in zip(["", "-1", "-2", "-3"], decoded_by_diffusers(sweep, row), strict=True):
        ours = Image.open(sweep.path / "points" / row["point"] / f"image{suffix}.png")
        assert np.abs(np.asarray(ours) - theirs).max() < 0.51


def test_the_diffusion_workload_saves_every_frame_with_more_ranks_than_tiles(sweep):
    row = sweep.row(model="wan_mini", n_gpus=3)
    assert row["vae_tiles"] == 2
    ours = np.stack([Image.open(file) for file in sorted((sweep.path / row["image"]).parent.iterdir())])
    assert np.abs(ours - decoded_by_diffusers(sweep, row)[0]).max() < 0.51


def test_a_row_has_the_baseline_with_its_own_tiles():
    points = plan("degree=2", "parallel.vae=false,true").points
    assert [(point.id, point.baseline, point.labels["parallel.vae"]) for point in points] == [
        ("00-single", "00-single", False),
        ("01-ulysses2", "00-single", False),
        ("02-single-vae", "02-single-vae", True),
        ("03-ulysses2-vae", "02-single-vae", True),
    ]
    assert points[0].key("parallel.vae").competes and not points[0].key("parallel.vae").affects_forecast


def test_it_turns_decoding_on_for_every_layout():
    points = plan("model=wan_mini", "parallel=all", "n_gpus=2", "parallel.vae=true").points
    assert len(points) > 4
    assert all(point.config["workload"]["decode"] and point.config["parallel"]["vae"] for point in points)


@pytest.mark.parametrize("other", ["workload.decode=false", "workload=attention"])
def test_it_is_dropped_where_nothing_is_decoded(other, tmp_path, capsys):
    assert main(["-m", other, "parallel.vae=false,true", "dry_run=true", f"out={tmp_path}"]) == 0
    assert len(SweepFolder(tmp_path).plan.points) == 1
    assert main([other, "parallel.vae=true", "dry_run=true", f"out={tmp_path / 'on'}"]) == 0
    assert "parallel.vae has no effect" in capsys.readouterr().out


def test_a_tile_must_overlap_by_whole_cells():
    with pytest.raises(BadInput, match="vae_tile=100 must be a positive multiple of 32"):
        plan("workload.vae_tile=100")


def test_another_class_of_vae_is_skipped():
    (point,) = plan("parallel.vae=true", "model.vae._class_name=AutoencoderTiny").points
    assert "cannot be spread for AutoencoderTiny" in point.skipped


def test_a_released_plan_reads_as_not_spread(tmp_path):
    point = SweepFolder(released_project(tmp_path) / "local").plan.points[-1]
    assert config_of(point).parallel.vae is config_of(point).layout.vae is False
