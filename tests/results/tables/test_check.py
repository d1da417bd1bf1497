"""What the output check makes of integers, of several pictures, and of files that were deleted."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import shardsweep
from launcher.cli import main
from tests.results.made_up import MadeUp

GREY = np.full((8, 8, 3), 100, np.uint8)


def saved(path, *outputs, tolerance=0.01):
    """A program's sweep, whose points have saved these tensors."""
    sweep = MadeUp(path, "workload=script", f"workload.path={__file__}", f"n_gpus={len(outputs)}")
    for point, output in zip(sweep.points, outputs, strict=True):
        sweep.finish(point.id, 1.0, tolerances={"x": tolerance})
        save_file({"x": output}, sweep.folder.output(point.id))
    return sweep


@pytest.mark.parametrize(("first", "last"), [(50_000, 50_300), (2**60, 2**60 + 1), (True, False)])
def test_integers_and_booleans_must_be_equal(tmp_path, first, last):
    sweep = saved(tmp_path, np.full(4096, first), np.array([first] * 4095 + [last]), tolerance=0.1)
    row = shardsweep.load(sweep.path).iloc[1]
    assert row["status"] == "wrong" and "in 1 element; integers must be equal" in row["reason"]


@pytest.mark.parametrize(("moved", "status"), [(1.005, 0), (1.02, 1)])
def test_the_output_gate_uses_a_programs_tolerance(tmp_path, moved, status, capsys):
    a, b = saved(tmp_path / "a", np.ones(4)), saved(tmp_path / "b", np.full(4, moved))
    assert main(["compare", str(a.path), str(b.path), "--gate", "output"]) == status
    assert ("the tolerance is 0.01" in capsys.readouterr().out) == bool(status)


def test_psnr_covers_every_picture(tmp_path):
    sweep = MadeUp(tmp_path, "degree=2")
    for slug, offsets in (("single", (0, 0)), ("ulysses2", (1, 10))):
        point = sweep.finish(slug, 1.0, picture=GREY + offsets[0])
        Image.fromarray(GREY + offsets[1]).save(sweep.folder.point_dir(point) / "image-1.png")
    row = shardsweep.load(tmp_path).iloc[1]
    assert (
        row["baseline_psnr_db"]
        == row["reference_psnr_db"]
        == pytest.approx(20 * np.log10([255, 25.5]).mean())
    )


def test_checks_outlive_the_files_that_they_were_made_from(tmp_path):
    sweep = MadeUp(tmp_path / "a", "degree=2,4,8")
    for slug, seconds, error in (("single", 4, 0), ("ulysses2", 2, 1e-6), ("ulysses4", 1, 0.5)):
        sweep.finish(slug, seconds, error=error, picture=GREY + seconds)
    main(["status", str(sweep.path)])
    before = shardsweep.load(sweep.path).drop(columns="output")
    for file in [*sweep.path.rglob("*.safetensors"), *sweep.path.rglob("*.png")]:
        file.unlink()
    main(["status", str(sweep.path)])
    assert shardsweep.load(sweep.path).drop(columns="output").equals(before)
    assert list(before["status"]) == ["ok", "ok", "wrong", "pending"] and before["speedup"][1] == 2

    sweep.finish("ulysses8", 0.5)
    late = shardsweep.load(sweep.path).iloc[3]
    assert (late["status"], late["checked"]) == ("ok", False) and "has been deleted" in late["reason"]

    main(["merge", str(tmp_path / "merged"), str(sweep.path)])
    assert list(shardsweep.load(tmp_path / "merged")["status"]) == ["ok", "ok", "wrong", "ok"]


def test_a_workloads_own_column_is_never_taken_for_ours(tmp_path):
    sweep = MadeUp(tmp_path, "degree=2")
    sweep.finish("single", 1.0, picture=GREY)
    sweep.finish("ulysses2", 1.0, picture=GREY + 10, columns={"worst_psnr_db": 99, "speedup": 7})
    row = shardsweep.load(tmp_path).iloc[1]
    assert (row["program_worst_psnr_db"], row["program_speedup"], row["speedup"]) == (99, 7, 1)
    assert row["worst_psnr_db"] == pytest.approx(28.1, abs=0.1)


def test_a_pending_row_of_a_sweep_of_repeats_has_no_figures(tmp_path):
    sweep = MadeUp(tmp_path, "repeats=1,2")
    sweep.finish(sweep.points[0].id, 1.0)
    assert list(shardsweep.load(tmp_path)["status"]) == ["ok", "pending"]
