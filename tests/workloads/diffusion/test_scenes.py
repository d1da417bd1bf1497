"""The trained mini model, as `make demo` runs it."""

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors import safe_open

from tests.support import ONCE, plan, run_grids
from workloads.diffusion.loading import shipped
from workloads.diffusion.scenes import train
from workloads.diffusion.scenes.draw import COLOURS

OTHER_PROMPT = "a green triangle left of a yellow circle"
DEFAULT = {"workload.prompt": "a red circle above a blue square"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    (folder / "prompts.txt").write_text(f"a blue square\n{OTHER_PROMPT}\n")
    grids = [
        {"parallel": "patch", "degree": 2, "parallel.sync_mode": ["corrected_async_gn", "no_sync"]},
        {"workload.prompt": OTHER_PROMPT},
        {"workload.prompts": str(folder / "prompts.txt"), "parallel": "pipefusion", "degree": 2},
    ]
    return run_grids(folder, grids, ONCE)


def shape_of(picture, colour):
    """Its centre as (x, y) from 0 to 1, and how much of its bounding box it fills."""
    ys, xs = np.nonzero(np.abs(picture - COLOURS[colour]).max(axis=-1) < 0.2)
    assert len(xs) > 2000
    return xs.mean() / 256, ys.mean() / 256, len(xs) / ((np.ptp(xs) + 1) * (np.ptp(ys) + 1))


def picture(sweep, where):
    return np.asarray(Image.open(sweep.path / sweep.row(where, n_gpus=1)["image"])) / 255


def test_it_draws_what_the_prompt_says(sweep):
    default, other = picture(sweep, DEFAULT), picture(sweep, {"workload.prompt": OTHER_PROMPT})
    red, blue, green, yellow = (
        shape_of(*pair) for pair in [(default, "red"), (default, "blue"), (other, "green"), (other, "yellow")]
    )
    assert red[1] < 0.5 < blue[1]
    assert green[0] < 0.5 < yellow[0]
    circle, square, triangle = np.pi / 4, 1, 0.5
    assert [red[2], blue[2], green[2], yellow[2]] == pytest.approx(
        [circle, square, triangle, circle], abs=0.08
    )


def test_staleness_has_a_real_cost(sweep):
    rows = sweep.rows(patch=2).set_index("parallel.sync_mode")
    assert (
        15 < rows.loc["no_sync", "baseline_psnr_db"] < rows.loc["corrected_async_gn", "baseline_psnr_db"] < 60
    )
    assert set(sweep.table["weights"]) == {"scenes"}
    assert sweep.table["quality_note"].isna().all()


def test_each_prompt_of_a_file_gets_the_picture_that_it_would_get_alone(sweep):
    row, alone = sweep.row(pipefusion=2), picture(sweep, {"workload.prompt": OTHER_PROMPT})
    ours, theirs = (
        [
            np.asarray(Image.open(sweep.path / "points" / point / name)) / 255
            for name in ("image.png", "image-1.png")
        ]
        for point in (row["point"], row["reference"])
    )
    assert np.array_equal(theirs[1], alone)
    psnrs = [-10 * np.log10(np.mean((a - b) ** 2)) for a, b in zip(ours, theirs, strict=True)]
    found = row[["baseline_psnr_db", "reference_psnr_db", "worst_psnr_db", "pictures"]]
    assert list(found) == pytest.approx([np.mean(psnrs), np.mean(psnrs), min(psnrs), 2]) and min(psnrs) > 15


@pytest.mark.parametrize("change", ["model.trained=false", "model.transformer.num_layers=4", "model=pixart"])
def test_any_other_architecture_has_random_weights_and_no_pictures(change):
    (point,) = plan(change).points
    assert (point.weights, point.config["workload"]["decode"]) == ("random", False)


def test_the_script_makes_files_like_the_shipped_ones(tmp_path, monkeypatch):
    def contents(path):
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            return shapes, yaml.safe_load(file.metadata()["config"])["_class_name"]

    config = tmp_path / "mini.yaml"
    config.write_text(yaml.safe_dump(plan().points[0].config))
    monkeypatch.setattr("sys.argv", ["train", str(config), "--steps=1", "--batch=1", f"--out={tmp_path}"])
    train.main()
    stored = [shipped.FOLDER / part / shipped.FILE for part in shipped.PARTS]
    assert [contents(tmp_path / path.relative_to(shipped.FOLDER)) for path in stored] == list(
        map(contents, stored)
    )
    assert sum(path.stat().st_size for path in stored) <= 6e6
