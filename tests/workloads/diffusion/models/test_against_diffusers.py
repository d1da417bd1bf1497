"""Saved pipelines through the command line, against diffusers running the same ones."""

import numpy as np
import pytest
from PIL import Image

from tests.support import ONCE, rel_error, run_grids
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.cases import DECODE, layout
from tests.workloads.diffusion.models.pipelines import PROMPT
from tests.workloads.diffusion.models.reference import generate, generate_stale


def assert_shows(path, pixels):
    assert pixels.std() > 0.05
    assert np.abs(np.asarray(Image.open(path)) - pixels * 255).max() < 1


@pytest.mark.parametrize("name", cases.SAVED)
def test_one_rank_gives_the_pipelines_latent_and_pictures(name, saved, sweep, row_of):
    row = row_of(cases.saved(saved.root, name) | DECODE)
    latent, pixels = generate(name, saved.pipelines[name])

    assert rel_error(sweep.tensors(row)["output"], latent) < 1e-4
    assert row["weights"] == str(saved.root / name)
    assert row["decode_s"] > 0
    folder = sweep.path / "points" / row["point"]
    if pixels.ndim == 5:
        assert sweep.path / row["image"] == folder / "frames/0002.png"
        for frames, video in zip(["frames", "frames-1"], pixels, strict=True):
            for path, frame in zip(sorted((folder / frames).iterdir()), video, strict=True):
                assert_shows(path, frame)
    else:
        assert_shows(sweep.path / row["image"], pixels[0])
        assert_shows(folder / "image-1.png", pixels[1])


def test_a_latent_that_ends_on_the_last_stage_is_decoded(saved, sweep, row_of):
    row = row_of(cases.saved(saved.root, "flux") | DECODE | layout(pipefusion=2, num_patches=1))
    assert_shows(sweep.path / row["image"], generate("flux", saved.pipelines["flux"])[1][0])


def test_random_weights_decode_too(sweep, row_of):
    picture = Image.open(sweep.path / row_of(cases.MINI["wan"] | cases.size(32, 48) | DECODE)["image"])
    assert picture.size == (48, 32)
    assert np.asarray(picture).std() > 1


@pytest.mark.parametrize(
    ("name", "split"), cases.STALE, ids=[f"{n}-{cases.label(s)}" for n, s in cases.STALE]
)
def test_a_stale_layout_gives_what_one_process_works_out(name, split, saved, sweep, row_of):
    """The simulation knows nothing of stages, Ulysses, ring or CFG split, so none may change the result."""
    row = row_of(cases.saved(saved.root, name) | split)
    mode = "pipefusion" if "parallel.pipefusion" in split else split.get("parallel.sync_mode", "async")
    parts = split.get("parallel.num_patches") or split["parallel.patch"]
    expected = generate_stale(name, saved.pipelines[name], mode, parts, split.get("parallel.warmup_steps", 1))

    assert (row["status"], row["exact"]) == ("ok", False), row["reason"]
    assert rel_error(sweep.tensors(row)["output"], expected) < 2e-5
    assert row["rel_error"] > 2e-4, "staleness must show, or the comparison proves nothing"


@pytest.mark.gpu
def test_checkpoints_load_straight_onto_a_gpu(saved, tmp_path):
    two_prompts = {"workload.prompt": ["fox", PROMPT]}
    grids = [cases.saved(saved.root, name) | two_prompts for name in ("flux", "sd3")]
    grids += [cases.with_lora(saved.root, "wan") | layout(**{axis: 2}) for axis in ("tensor", "pipefusion")]
    common = ONCE | {"device": "cuda", "dtype": "float32", "workload.steps": cases.STEPS}
    sweep = run_grids(tmp_path, grids, common)
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    for name in ("flux", "sd3"):
        row = sweep.row({"workload.prompt": PROMPT}, model=name)
        assert rel_error(sweep.tensors(row)["output"], generate(name, saved.pipelines[name])[0]) < 1e-4
