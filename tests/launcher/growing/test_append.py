import os
from unittest import mock

import pandas as pd
import pytest

from launcher.backends.base import Refused
from results import load
from results.store.folder import SweepFolder
from results.store.records import JobKind
from tests.support import released_project

FIRST = ("-m", "degree=1,2", "workload.steps=2", "out=a")
MORE = ("-m", "parallel=ring,ulysses", "degree=2", "workload.steps=2", "out=a", "append=true")


def test_only_what_is_lacking_runs_against_the_stored_baseline(run, ranks):
    run(*FIRST)
    before, ranks.seconds = load("a"), 0.5
    assert run(*MORE, "timeout=99", "launcher.max_ranks=8")[0] == 0
    after = load("a")
    assert ranks.ran == ["02-ring2"]
    pd.testing.assert_frame_equal(after[:2], before)
    assert list(after.loc[2, ["degree", "baseline", "speedup", "checked"]]) == [2, "00-single", 4, True]
    assert run(*MORE)[0] == 0 and ranks.ran == []


def test_only_what_is_new_is_typed_and_a_tag_makes_no_point(run, ranks):
    run(*FIRST, "+tags.night=1")
    _, text = run("degree=2,4", "+tags.night=2", "out=a", "append=true")
    assert ranks.ran == ["02-ulysses4"] and "shardsweep -m degree=2,4 workload.steps=2 +tags.night=2" in text
    assert [point.tags["night"] for point in SweepFolder("a").plan.points] == ["1", "1", "2"]


def test_a_new_value_is_judged_as_if_it_had_been_swept(run):
    run(*FIRST)
    _, text = run("degree=2", "workload.steps=3", "out=a", "append=true")
    assert list(load("a")["baseline"]) == ["00-single"] * 2 + ["02-single"] * 2
    assert all(f"Verdict for diffusion, pixart_mini, workload.steps={n}\n" in text for n in (2, 3))


@pytest.mark.parametrize(
    "argv, status, said",
    [
        (
            ["degree=4", "~workload.steps", "out=a"],
            2,
            "what 00-single means: its workload.steps is 2, and here 10",
        ),
        (["launcher=slurm", "out=a"], 2, "the sweep has launcher=local"),
        (["degree=4"], 2, "needs the sweep to add to"),
        (["degree=4", "out=a", "dry_run=true"], 0, "02-ulysses4"),
    ],
)
def test_bad_input_and_dry_runs_change_nothing(run, contents, argv, status, said):
    run(*FIRST)
    before = contents(".")
    found, text = run(*argv, "append=true")
    assert found == status and said in text and contents(".") == before
    assert status == 0 or text.count("\n") == 1


def test_a_kill_at_any_step_loses_nothing(run, stops):
    run(*FIRST)
    before, sizes = load("a")["latency_s"], set()
    for copy in stops(*MORE):
        sizes.add(len(table := load(copy / "a")))
        assert list(table["latency_s"][:2]) == list(before)
        run("resume", copy / "a", "--retry-failed")
        assert set(load(copy / "a")["status"]) == {"ok"}
    assert sizes == {2, 3}


def test_a_refused_submission_is_undone(run, contents, monkeypatch):
    def refuse(monitor, jobs):
        monitor.folder.new_job(JobKind.BATCH, [["02-ring2"]])
        raise Refused("no such partition")

    run(*FIRST)
    before = contents("a")
    monkeypatch.setattr("launcher.backends.local.run", refuse)
    assert run(*MORE)[0] == 2
    assert {file: data for file, data in contents("a").items() if file.name != ".reserve"} == before


def test_a_released_folder_lends_its_baseline(run, ranks, tmp_path):
    folder = released_project(tmp_path) / "local"
    old = SweepFolder(folder).plan.points[2].config
    assert "negative_prompt" not in (folder / "plan.json").read_text()
    same = [f"{key}={old[key]}" for key in ("device", "repeats", "warmup_runs")]
    same += [f"workload.{key}={old['workload'][key]}" for key in ("height", "steps")]
    same += [f"model={old['model']['name']}", f"model.adapter={old['model']['adapter']}"]
    same.append("~experiment")
    os.chdir(folder.parent)
    _, text = run("parallel=ring", "degree=2", *same, "out=local", "append=true")
    assert ranks.ran == ["02-single", "04-ring2"], text
    assert load(folder)["speedup"][4] == 2
    _, text = run("+env.ALGO=tree", "launcher.max_ranks=8", "timeout=9", *same, "out=local", "append=true")
    assert ranks.ran == ["05-single"] and text.count("Verdict for diffusion") == 1
    assert "timeout" not in load(folder)


def test_secrets_match_by_name_and_reach_no_file(run, ranks, contents, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    run(*FIRST, "+env.MY_TOKEN=first-value")
    run(*MORE, "+env.MY_TOKEN=second-value")
    assert ranks.ran == ["02-ring2"] and os.environ["SECRET_MY_TOKEN"] == "second-value"
    assert not any(b"-value" in data for data in contents("a").values())


def test_a_job_that_read_the_old_plan_goes_on(run):
    run(*FIRST)
    assert len((waiting := SweepFolder("a")).plan.points) == 2
    run(*MORE)
    SweepFolder("a").new_job(JobKind.BATCH, [["02-ring2"]])
    assert list(waiting.owners()) == ["02-ring2"]


def test_a_work_keeps_its_reference(run, ranks):
    priced = "out=a", "+reference.workload.steps=8"
    run("workload.steps=2", "compile=true", *priced)
    assert run("workload.steps=4", "compile=false", *priced, "append=true")[0] == 0
    assert ranks.ran == ["02-single"] and set(load("a")["reference"]) == {"00-single"}

    assert (
        "repeat its +reference.workload.steps="
        in run("workload.steps=6", "~reference.workload.steps", "out=a", "append=true")[1]
    )
    other = "workload.steps=2", "compile=true", "out=a", "+reference.workload.steps=9", "append=true"
    assert "what 01-single means: its reference is 00-single" in run(*other)[1]
    assert len(load("a")) == 3


@mock.patch.dict(os.environ)  # a launcher puts the secrets there
def test_another_value_of_a_secret_is_explained_and_the_advice_adds_it(run, tmp_path):
    (tmp_path / "train.py").touch()
    script = ("-m", "workload=script", "workload.path=train.py", "out=a", "append=true")
    first, second = "[--api_token=sks]", "[--api_token=ohwx]"
    run(*script, f"workload.args={first}", "dry_run=true")
    _, text = run(*script, f"workload.args={second}", "dry_run=true")
    assert "Appending 0 points" in text and "does not store the secret API_TOKEN" in text
    _, text = run(*script, f"workload.args={first},{second}", "dry_run=true")
    assert "Appending 1 point to the sweep's 1;" in text
