import json
import math

import numpy as np
import pytest
from PIL import Image

import results
from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.growing.append import grow
from launcher.planning.plan import make_plan
from results.ranking import verdict
from results.ranking.tasks import task_groups
from results.store.files import FolderError
from results.tables.pictures import ssim
from tests.results.made_up import MadeUp

GREY = np.full((8, 8, 3), 100)
FEW, MANY = {"workload.steps": 4}, {"workload.steps": 8}
PRICED = "workload.steps=4,8", "degree=1,2", "+reference.workload.steps=8"


def decibels(levels):
    return 20 * math.log10(255 / levels)


def add_pictures(sweep, point, offsets):
    for name, offset in offsets.items():
        (path := sweep.folder.point_dir(point) / name).parent.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(GREY + offset)).save(path)


def test_a_lossy_row_is_priced_by_the_reference_and_proved_by_its_baseline(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED, "workload.batch_size=2")
    merge = sweep.merge()
    for slug, seconds, where, error, offset in [
        ("single", 4.0, FEW, 0.5, 5),
        ("ulysses2", 2.5, FEW, 0.5, 5),
        ("single", 8.0, MANY, 0, 0),  # the last to end
    ]:
        merge.refresh(sweep.finish(slug, seconds, where, error=error, picture=GREY + offset))
    assert merge.rows == sweep.merge().rows
    row = merge.rows["01-ulysses2"]
    expected = {
        "status": "ok",
        "baseline": "00-single",
        "speedup": 1.6,
        "rel_error": 0,
        "baseline_psnr_db": math.inf,
    }
    expected |= {"reference": "02-single", "reference_speedup": 3.2, "reference_error": 0.5, "exact": False}
    expected |= {
        "worst_psnr_db": decibels(5),
        "lossy_methods": "workload.steps",
        "gpu_seconds_per_sample": 2.5,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    [work] = task_groups(merge)
    one_rank = verdict.contests(work)[0].choices
    assert [(c.kind, c.row["point"]) for c in one_rank] == [
        ("exact", "02-single"),
        ("lossy", "00-single"),
    ]


def test_a_method_that_strays_is_wrong_on_one_rank_and_on_two(tmp_path):
    sweep = MadeUp(tmp_path, "compile=true,false", "degree=1,2")
    for compiled in (True, False):
        for slug in ("single", "ulysses2"):
            sweep.finish(slug, 1.0 if compiled else 2.0, {"compile": compiled}, error=0.01 * compiled)
    table = results.load(tmp_path)
    assert list(table["status"]) == ["wrong", "wrong", "ok", "ok"]
    assert "strays from its reference: output differs from 02-single's by 1.0e-02" in table["reason"][0]
    assert table[["speedup", "reference_speedup"]][:2].isna().all(axis=None)


def test_methods_that_agree_compete(tmp_path):
    sweep = MadeUp(tmp_path, "compile=true,false")
    sweep.finish("00-single", 1.0)
    sweep.finish("01-single", 2.0)
    [work] = task_groups(merge := sweep.merge())
    assert verdict.contests(work)[0].choices[0].row["point"] == "00-single"
    assert [merge.rows["00-single"][name] for name in ("speedup", "reference_speedup")] == [1, 2]


@pytest.mark.parametrize(
    ("swept", "errors", "wrong"),
    [
        (["workload=audio_train", "repeats=5,9", "compile=false,true"], [0, 0, 0.5, 0.5], []),
        (["workload=audio_train", "repeats=5,9", "compile=false,true"], [0, 0, 0.5, 0], ["03-single"]),
        (["repeats=5,9", "compile=false,true"], [0, 0, 0, 0.5], ["03-single"]),
        (["+reference.repeats=1", "compile=false,true"], [0, 0, 0.5], ["02-single"]),
        (["workload=attention", "workload.backend=my.a,my.b", "workload.tolerance=0.1"], [-0.08, 0.08], []),
    ],
)
def test_a_row_is_held_only_to_one_that_it_should_equal(tmp_path, swept, errors, wrong):
    sweep = MadeUp(tmp_path, *swept)
    merge = sweep.merge()
    for point, error in reversed(list(zip(sweep.points, errors, strict=True))):
        merge.refresh(sweep.finish(point.id, 1.0, error=error))
    assert merge.rows == sweep.merge().rows
    assert [name for name, row in merge.rows.items() if row["status"] != "ok"] == wrong


def test_quality_covers_every_sample_and_frame_or_is_left_empty(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED)
    ours, theirs = (sweep.finish("single", 1.0, where, picture=GREY) for where in (FEW, MANY))
    offsets = {"image-1.png": 2, "frames-2/0000.png": 4, "frames-2/0001.png": 16}
    add_pictures(sweep, ours, offsets)
    add_pictures(sweep, theirs, dict.fromkeys(offsets, 0))
    row = sweep.merge().rows[ours]
    assert row["reference_psnr_db"] == pytest.approx(np.mean([decibels(n) for n in (2, 4, 16)]))
    assert (row["worst_psnr_db"], row["pictures"]) == (pytest.approx(decibels(16)), 4)
    assert row["worst_picture"] == f"points/{ours}/frames-2/0001.png"
    assert row["worst_ssim"] < row["reference_ssim"] < 1

    (tmp_path / row["worst_picture"]).unlink()
    assert results.load(tmp_path)["worst_psnr_db"].isna()[0], "the rest would flatter it"


def test_the_smallest_layout_serves_where_one_rank_cannot_make_the_reference(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED)
    lossy = sweep.finish("single", 1.0, FEW, picture=GREY + 3)
    sweep.fail("single", "oom", "rank 0: out of memory", MANY)
    merge = sweep.merge()
    merge.refresh(substitute := sweep.finish("ulysses2", 3.0, MANY, picture=GREY))
    row = merge.rows[lossy]
    assert (row["reference"], row["worst_psnr_db"]) == (substitute, pytest.approx(decibels(3)))


@pytest.mark.parametrize(("slug", "keys"), [("single", {"offload": 1}), ("ulysses2", {"offload": 0})])
def test_an_exact_rows_pictures_serve_where_the_references_vae_ran_out_of_memory(tmp_path, slug, keys):
    sweep = MadeUp(tmp_path, *PRICED, "offload=0,1")
    lossy = sweep.finish("single", 1.0, FEW | {"offload": 1}, picture=GREY + 3)
    failure = {"decode_error": "OutOfMemoryError: CUDA out of memory"}
    reference = sweep.finish("single", 2.0, MANY | {"offload": 0}, columns=failure)
    merge = sweep.merge()
    assert "worst_psnr_db" not in merge.rows[lossy]
    merge.refresh(sweep.finish(slug, 3.0, MANY | keys, picture=GREY))
    row = merge.rows[lossy]
    assert (row["reference"], row["reference_speedup"]) == (reference, 2)
    assert row["worst_psnr_db"] == pytest.approx(decibels(3))
    assert merge.rows == sweep.merge().rows
    assert (merge.rows[reference]["status"], merge.rows[reference]["warnings"]) == ("ok", "VAE out of memory")


def test_a_wrong_rows_pictures_never_serve_as_the_references(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED, "offload=0,1")
    lossy = sweep.finish("single", 1.0, FEW | {"offload": 1}, picture=GREY + 3)
    sweep.finish("single", 2.0, MANY | {"offload": 0}, columns={"decode_error": "out of memory"})
    sweep.finish("ulysses2", 1.5, MANY | {"offload": 0}, picture=GREY + 50, error=5.0)
    sweep.finish("single", 3.0, MANY | {"offload": 1}, picture=GREY)
    assert sweep.merge().rows[lossy]["worst_psnr_db"] == pytest.approx(decibels(3))


def test_an_offloaded_row_that_ends_last_still_serves_as_the_reference(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED, "offload=0,1")
    lossy = sweep.finish("single", 1.0, FEW | {"offload": 1}, picture=GREY + 3)
    sweep.fail("single", "oom", "rank 0: out of memory", MANY | {"offload": 0})
    merge = sweep.merge()
    merge.refresh(sweep.finish("single", 3.0, MANY | {"offload": 1}, picture=GREY))
    assert merge.rows[lossy]["worst_psnr_db"] == pytest.approx(decibels(3))


def test_a_plan_that_names_no_references_gets_those_that_planning_gives(tmp_path):
    sweep = MadeUp(tmp_path, "compile=true,false", "degree=1,2", "seed=1,2", "+env.A=1,2")
    stored = json.loads(sweep.folder.plan_file.read_text())
    del stored["traits"]
    for point in stored["points"]:
        del point["reference"], point["lossy"]
    sweep.folder.plan_file.write_text(json.dumps(stored))
    found = list(results.load(tmp_path)["reference"])
    assert found == [point.reference for point in sweep.points] and len(set(found)) == 2


def test_ssim_is_scikit_images():
    """The figures are `structural_similarity(a, b, channel_axis=-1)` of its version 0.26."""
    y, x, c = np.indices((24, 31, 3))
    picture = np.uint8((x * 7 + y * y + 40 * c) % 256)
    others = np.roll(picture, 1, 1), picture // 2, 255 - picture
    found = [ssim(Image.fromarray(picture), Image.fromarray(other)) for other in others]
    assert found == pytest.approx([0.8359750699455993, 0.6421603787058329, -0.873595230362045])


def test_a_plainer_point_that_is_appended_judges_the_stored_ones(tmp_path):
    stored = MadeUp(tmp_path, "compile=true", "degree=1,2")
    for slug in ("single", "ulysses2"):
        stored.finish(slug, 1.0, error=0.5)
    request = read_request(composer := Composer([]), ["compile=false"], multirun=True)
    grown = grow(stored.folder.plan, make_plan(composer, request), request).plan
    with stored.folder.growing(grown, OSError):
        merge = stored.merge()
        merge.refresh(MadeUp.of(stored.folder).finish("02-single", 2.0))
    assert [merge.rows[name]["status"] for name in merge.points] == ["wrong", "wrong", "ok"]
    assert merge.rows == stored.merge().rows


@pytest.mark.parametrize("reference", ["00-single", "nowhere", None])
def test_a_reference_that_is_not_its_own_is_damage(tmp_path, reference):
    file = MadeUp(tmp_path, "compile=true,false").folder.plan_file
    stored = json.loads(file.read_text())
    stored["points"][1]["reference"] = reference
    file.write_text(json.dumps(stored))
    with pytest.raises(FolderError, match="damaged: point 00-single: the plan has no reference"):
        results.load(tmp_path)


def test_a_workloads_own_image_column_may_name_any_file_or_none(tmp_path):
    sweep = MadeUp(tmp_path, "degree=1,2,4")
    for point, offset in zip(sweep.points[:2], (0, 4), strict=True):
        sweep.finish(point.id, 1.0, columns={"image": f"points/{point.id}/{point.id}.png"})
        add_pictures(sweep, point.id, {f"{point.id}.png": offset})
    sweep.finish("ulysses4", 1.0, columns={"image": "a long caption " * 30})
    found = [row.get("worst_psnr_db") for row in sweep.merge().rows.values()]
    assert found == [math.inf, pytest.approx(decibels(4)), None]


def test_a_skipped_lossy_point_does_not_change_the_works_title(tmp_path):
    sweep = MadeUp(tmp_path, *PRICED, "parallel=tensor", "degree=1,3")
    assert sweep.points[1].skipped
    assert task_groups(sweep.merge())[0].title == "diffusion, pixart_mini"
