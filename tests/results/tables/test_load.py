import csv
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import results
from results.store.files import FolderError
from results.tables.rows import RANDOM_WEIGHTS
from tests.results.made_up import MadeUp

TEXTS = ["=1+1", " =1+1", "-2", "@here", "'quoted", 'a "b", c\r\nd', "007", "NA", "猫"]
GREY = np.full((8, 8, 3), 100)


def test_text_is_safe_in_the_csv_and_unchanged_in_load(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", f"seed=range({len(TEXTS) + 1})")
    for point, text in zip(sweep.points, TEXTS, strict=False):
        sweep.fail(point.id, "failed", text)
    sweep.finish(sweep.points[-1].id, 1, columns={"=name": -2.5})
    sweep.merge().write()

    with sweep.folder.results_csv.open(newline="", encoding="utf-8") as file:
        *failed, last = csv.DictReader(file)
    assert [row["reason"] for row in failed] == [f"'{text}" for text in TEXTS[:5]] + TEXTS[5:]
    assert last["'=name"] == "-2.5"
    assert list(results.load(sweep.path)["reason"][:-1]) == TEXTS


def test_columns_keep_their_types_beside_empty_cells_in_a_moved_folder(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "degree=2", "workload.prompt='=1','007'")
    sweep.finish("00-single", 1, peak_memory_bytes=2**53 + 1)
    table = results.load(shutil.move(sweep.path, tmp_path / "moved"))

    types = table.dtypes.astype(str)
    assert list(types[["n_gpus", "latency_s", "shared", "status"]]) == [
        "Int64",
        "float64",
        "boolean",
        "string",
    ]
    assert table["peak_memory_bytes"][0] == 2**53 + 1 and table["peak_memory_bytes"][1] is pd.NA
    assert list(table["workload.prompt"]) == ["=1", "=1", "007", "007"]


def test_a_folder_without_a_sweep_is_refused(tmp_path):
    with pytest.raises(FolderError, match="not a sweep folder"):
        results.load(tmp_path)


def test_psnr_is_against_the_baselines_picture(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,patch,ring,cfg,tensor", "degree=2")
    other = np.random.default_rng(0).integers(0, 256, GREY.shape)
    sweep.finish("single", 1, picture=GREY)
    sweep.finish("ulysses2", 1, picture=GREY)
    sweep.finish("patch2-w1", 1, picture=other)
    sweep.finish("ring2", 1, picture=GREY[:4])
    damaged = sweep.finish("cfg2", 1, picture=GREY)
    (sweep.folder.point_dir(damaged) / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Image.fromarray(GREY.astype(np.uint8)).save(tmp_path / "outside.png")
    sweep.finish("tensor2", 1, columns={"image": "../outside.png"})

    table = results.load(sweep.path)
    expected = 10 * math.log10(255**2 / np.mean((other - GREY) ** 2))
    assert list(table["baseline_psnr_db"]) == pytest.approx(
        [math.inf, math.inf, expected, *[math.nan] * 3], nan_ok=True
    )
    assert set(table["status"]) == {"ok"}


@pytest.mark.parametrize("weights, note", [("random", RANDOM_WEIGHTS), ("trained", "")])
def test_quality_figures_on_random_weights_carry_a_note(tmp_path, weights, note):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,patch,ring", "degree=2", weights=weights)
    sweep.finish("single", 1)
    sweep.finish("ulysses2", 1)  # its error is a check, and means the same on any weights
    sweep.finish("patch2-w1", 1, error=0.1)
    sweep.finish("ring2", 1, picture=GREY)
    assert list(results.load(sweep.path)["quality_note"].fillna("")) == ["", "", note, note]
