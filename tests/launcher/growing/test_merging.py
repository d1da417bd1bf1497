import shutil

import pytest

from results import load
from results.store.records import JobKind
from tests.results.made_up import MadeUp
from tests.support import ROOT, released_project


def measured(path, *overrides, seconds=1.0, shade=0, **fields):
    sweep = MadeUp(path, *overrides)
    for point in sweep.points:
        sweep.finish(point.id, seconds / point.n_gpus, picture=[[[shade] * 3]], **fields)
    return sweep


def test_two_machines_keep_their_own_figures_and_every_verb_reads_them(run, contents):
    measured("a", "degree=2")
    measured("b", "degree=2", seconds=3, shade=200, device="Other")
    before = contents("a") | contents("b")
    status, text = run("merge", "all", "a", "b")
    assert status == 0 and "2 ranks on Other" in text and contents("a") | contents("b") == before
    assert run("compare", "b", "all")[1].endswith(": 2 same.\n")
    shutil.rmtree("b")
    table = load("all")
    assert list(table["point"]) == ["00-single", "01-ulysses2", "02-single", "03-ulysses2"]
    assert list(table["latency_s"]) == [1, 0.5, 3, 1.5] and list(table["speedup"]) == [1, 2, 1, 2]
    assert table["image"][3] == "points/03-ulysses2/image.png" and table["baseline_psnr_db"][3] == float(
        "inf"
    )
    assert table["merged_from"][3].endswith("/b:01-ulysses2")
    for argv in (["status"], ["resume"], ["cancel"], ["report"], ["compare", "a"]):
        assert run(*argv, "all")[0] == 0


def test_what_the_sources_differ_in_is_shown(run):
    measured("a", "degree=2", "seed=1")
    measured("b", "degree=2", "seed=2")
    _, text = run("merge", "all", "a", "b")
    assert "pixart_mini, seed=1\n" in text and "pixart_mini, seed=2\n" in text


def test_unfinished_points_give_way_or_resume(run, ranks):
    a = MadeUp("a", "parallel=ulysses,ring", "degree=2")
    a.folder.new_job(JobKind.BATCH, [["02-ring2"]], slurm_id="7")
    measured("b", "degree=2")
    shutil.copytree("b", "copy")
    run("merge", "all", "a", "b", "copy")
    assert list(load("all")["status"]) == ["pending", "ok", "ok"]
    assert run("resume", "all")[0] == 0 and ranks.ran == ["02-ring2"]
    assert load("all")["speedup"][0] == 2


def test_released_folders_merge_and_queued_jobs_are_named(run, tmp_path):
    queued = shutil.copytree(ROOT / "tests/fixtures/format-1", "queued")
    shutil.rmtree("queued/points/01-ulysses2")
    status, text = run("merge", "all", released_project(tmp_path) / "local", queued)
    assert status == 0 and "queued has jobs that may still be queued" in text and len(load("all")) == 8
    status, text = run("resume", "all")
    assert status == 2 and "has launcher=slurm, and this folder runs launcher=local" in text


@pytest.mark.parametrize(
    "argv, said",
    [
        (["all", "a", "again"], "clash: they are one point, measured twice on one machine"),
        (["all", "a", "forecast"], "is a forecast"),
        (["all", "a", "nowhere"], "is not a sweep folder"),
        (["again", "a"], "is not an empty folder"),
        (["a/all", "a"], "lies inside"),
    ],
)
def test_bad_input_changes_nothing(run, contents, argv, said):
    measured("a", "degree=2")
    measured("again", "degree=2", seconds=2)
    MadeUp("forecast", "launcher=forecast")
    before = contents(".")
    status, text = run("merge", *argv)
    assert status == 2 and said in text and text.count("\n") == 1 and contents(".") == before


def test_a_kill_at_any_step_leaves_no_half_folder(stops):
    measured("a", "degree=2")
    measured("b", "degree=2", seconds=2)
    copies = stops("merge", "all", "a", "b", "--keep-both")
    assert len(copies) > 4 and not any((copy / "all").exists() for copy in copies)
    assert list(load("all")["latency_s"]) == [1, 0.5, 2, 1]


def test_a_row_keeps_its_reference_whatever_the_other_folder_made_of_its_keys(run):
    run("workload.steps=2", "degree=2", "out=a")
    run("workload.steps=2", "degree=2", "+reference.workload.steps=8", "out=b")
    assert run("merge", "both", "a", "b")[0] == 0
    table = load("both")
    assert list(table["reference"]) == ["00-single"] * 2 + ["02-single"] * 3
    assert list(table["lossy_methods"].notna()) == [False] * 3 + [True] * 2


def test_a_reference_that_never_ran_gives_way_to_the_other_folders(run):
    run("-m", "compile=true,false", "out=a")
    run("compile=true", "degree=2", "dry_run=true", "out=b")
    run("merge", "both", "a", "b")
    assert list(load("both")["reference"]) == ["01-single"] * 3
