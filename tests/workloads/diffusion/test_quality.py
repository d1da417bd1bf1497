"""`quality=[...]`: more measures of a row's pictures, against figures that are computed here."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import shardsweep
from results.store.folder import SweepFolder
from results.tables import scores
from tests.support import ONCE, launcher, plan, run_sweep
from tests.workloads.diffusion import measures
from workloads.diffusion import quality
from workloads.diffusion.scoring import Dino, score_pictures
from workloads.spec import BadInput

MINE = "tests.workloads.diffusion.measures"
CPU = torch.device("cpu")


def pictures_of(folder, row):
    return [
        Image.open(file).convert("RGB") for file in sorted((folder / row["image"]).parent.glob("image*.png"))
    ]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    (folder / "prompts.txt").write_text("a red circle\na blue square above a green triangle\n")
    asked = f"quality=[{MINE}:mae,{MINE}:closeness,{MINE}:crashes_late]"
    once = [f"{key}={value}" for key, value in ONCE.items()]
    prompts = f"workload.prompts={folder / 'prompts.txt'}"
    return run_sweep(folder, "cache=interval", "workload.steps=4", asked, prompts, *once)


def test_a_row_has_the_mean_and_the_worst_of_a_users_measures(sweep):
    row = sweep.row({"cache.name": "interval"})
    reference = sweep.row(point=row["reference"])
    expected = list(map(measures.mae, pictures_of(sweep.path, row), pictures_of(sweep.path, reference)))
    assert len(expected) == 2 and min(expected) < max(expected)
    assert row["mae"] == pytest.approx(np.mean(expected))
    assert row["worst_mae"] == pytest.approx(max(expected))
    assert row["worst_closeness"] == pytest.approx(-max(expected))
    assert reference["worst_mae"] == 0
    assert row["end_to_end_s"] > row["latency_s"] + row["decode_s"]


def test_a_measure_that_raises_costs_only_its_columns(sweep):
    row = sweep.row({"cache.name": "interval"})
    assert row["status"] == "ok"
    assert row["quality_error"] == f"quality=[{MINE}:crashes_late] failed: RuntimeError: no colours, please"


def test_scores_are_not_shown_for_other_pictures(sweep, tmp_path):
    row = sweep.row({"cache.name": "interval"})
    copy = shutil.copytree(sweep.path, tmp_path / "copy")
    assert shardsweep.load(copy)["mae"].notna().all()
    Image.new("RGB", (256, 256)).save(copy / row["image"])
    assert shardsweep.load(copy).set_index("point")["mae"].isna()[row["point"]]


@pytest.mark.parametrize("order", [(1, 2, 4), (4, 2, 1), (2, 1, 4), (4, 2), (2, 4)])
def test_every_row_is_scored_in_any_order_and_without_the_reference(order, tmp_path):
    folder = SweepFolder.create(tmp_path / "sweep", plan("degree=1,2,4", f"quality=[{MINE}:mae]"))
    points = {point.n_gpus: point.id for point in folder.plan.points}
    images = {ranks: f"points/{points[ranks]}/image.png" for ranks in order}
    for ranks, image in images.items():
        directory = folder.point_dir(points[ranks])
        directory.mkdir()
        Image.new("RGB", (8, 8), (10 * ranks,) * 3).save(folder.path / image)
        assert not score_pictures(["mae"], SimpleNamespace(directory=directory, device=CPU), image)
    smallest = min(order)
    for ranks, image in images.items():
        assert scores.cells(folder, image, images[smallest])["mae"] == 10 * (ranks - smallest)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("[lpips]", "must be dino, or module:function"),
        ("[mine:ssim]", "needs the column worst_ssim, which is taken"),
        ("[a:f,b:f]", r"quality=\[b:f\] needs the column f"),
    ],
)
def test_a_bad_entry_is_refused_in_the_plan(asked, message):
    with pytest.raises(BadInput, match=message):
        plan(f"quality={asked}")


def test_a_function_that_is_no_measure_is_refused_before_any_job(tmp_path):
    with pytest.raises(BadInput, match="must take two arguments"):
        quality.try_measure(measures.one_argument)
    done = launcher(f"quality=[{MINE}:wordy]", f"out={tmp_path / 'sweep'}")
    assert done.returncode == 2 and "must return one number, but it returned str" in done.stderr
    assert not (tmp_path / "sweep").exists()


@pytest.mark.download
def test_dino_is_what_transformers_gives_and_forgives_a_shift():
    quality.fetch(["dino"])
    first, shifted, other = (Image.new("RGB", (256, 256), "white") for _ in range(3))
    first.paste("red", (60, 60, 160, 160))
    shifted.paste("red", (90, 90, 190, 190))
    other.paste(Image.effect_mandelbrot((100, 100), (-2, -1.5, 1, 1.5), 50), (60, 60))
    assert measures.mae(shifted, first) > measures.mae(other, first)

    folder = quality.DINO_MODEL.local
    (quality.DINO_MODEL / "preprocessor_config.json").fetch()
    processor = transformers.BitImageProcessorPil.from_pretrained(folder)
    inputs = processor([shifted, first], size={"shortest_edge": 224}, return_tensors="pt")
    with torch.no_grad():
        embeddings = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, 0]
        dino = Dino(CPU)
        assert dino(shifted, first) == pytest.approx(float(torch.cosine_similarity(*embeddings, dim=0)), 1e-4)
        assert dino(first, first) == 1 > dino(shifted, first) > dino(other, first)
