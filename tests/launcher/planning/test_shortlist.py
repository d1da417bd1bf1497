"""`forecast=DIR best=K`. Nothing here starts a rank."""

import shlex
from dataclasses import replace

import pytest

from launcher.cli import main
from results.forecast import real_sweep
from results.store.folder import SweepFolder
from tests.results.made_up import CARD, MadeUp
from tests.support import write_experiment

LAYOUTS = ("parallel=ulysses,ring,tensor,patch,cfg", "degree=2")
SECONDS = {"single": 2.0, "ulysses2": 1.3, "ring2": 1.1, "tensor2": 1.4, "patch2-w1": 1.2, "cfg2": 1.0}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(*overrides, path="f", too_large=("cfg2",)):
    made = MadeUp(path, "launcher=forecast", *LAYOUTS, *overrides)
    for point in made.points:
        slug = point.id.partition("-")[2]
        made.predict(point.id, SECONDS[slug], peak=CARD if slug in too_large else 10**9)
    return made


def planned(*argv):
    """Why each point is skipped, or None."""
    assert main(["-m", *argv, "dry_run=true", "out=real"]) == 0
    return {point.id: point.skipped for point in SweepFolder("real").plan.points}


def kept(*argv):
    return [point.partition("-")[2] for point, skipped in planned(*argv).items() if not skipped]


def test_only_the_best_that_fit_run_and_the_rest_say_why(capsys):
    predicted()
    assert planned(*LAYOUTS, "forecast=f", "best=2") == {
        "00-single": None,
        "01-ulysses2": "forecast at 1.30 s, place 3 of the 4 that fit; best=2",
        "02-ring2": None,
        "03-tensor2": "forecast at 1.40 s, place 4 of the 4 that fit; best=2",
        "04-patch2-w1": None,
        "05-cfg2": "forecast not to fit: 80.0 GB and headroom on a GPU of 80.0 GB",
    }
    shown = capsys.readouterr().out
    assert "the forecast leaves out 3 points" in shown and "02-ring2" in shown and "tensor2" not in shown


def test_whatever_could_still_win_runs_and_so_does_each_kind_of_traffic(capsys):
    made = MadeUp("f", "launcher=forecast", *LAYOUTS)
    made.predict("single", 2.0)
    for slug, seconds, low, traffic in [
        ("cfg2", 1.0, 0.9, "blocking"),
        ("ulysses2", 1.2, 1.15, "blocking"),
        ("tensor2", 1.3, 1.05, "blocking"),  # its best case beats the first's worst
        ("ring2", 1.5, 1.4, "overlapped"),
        ("patch2-w1", 1.6, 1.4, "overlapped"),
    ]:
        made.predict(slug, seconds, latency_low_s=low, latency_high_s=seconds + 0.1, traffic=traffic)
    assert kept(*LAYOUTS, "forecast=f", "best=1") == ["single", "ring2", "tensor2", "cfg2"]
    assert "beyond best=1, these could still win" in capsys.readouterr().out


def test_what_the_forecast_assumed_is_said(capsys):
    predicted()
    planned(*LAYOUTS, "forecast=f", "threads=4", "seed=3", "workload.attention=flash")
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note:")]
    assert notes[1:] == [
        "note: the forecast was made on Card, for nvlink",
        "note: threads is 4 here, but 1 in the forecast",
    ]


@pytest.mark.parametrize("asks", ["device=cuda", "launcher=slurm"])
def test_a_forecast_from_a_cpu_does_not_choose_for_gpus(capsys, asks):
    made = predicted()
    for point in made.points:
        made.folder.write_record(point.id, replace(made.folder.record(point.id, 0), device="cpu (Xeon)"))
    assert main(["-m", *LAYOUTS, "forecast=f", asks, "dry_run=true"]) == 2
    assert "was made on a CPU, and this sweep asks for GPUs" in capsys.readouterr().err


def test_three_is_the_default_on_slurm_too():
    predicted()
    assert kept(*LAYOUTS, "forecast=f", "launcher=slurm") == ["single", "ulysses2", "ring2", "patch2-w1"]


def test_the_choice_is_among_the_points_asked_for():
    predicted()
    assert kept("parallel=ulysses,tensor", "degree=2", "forecast=f", "best=1") == ["single", "ulysses2"]


@pytest.mark.parametrize("setting", ["+env.ALGO=x,y", "repeats=3,5", "seed=1,2"])
def test_settings_share_their_layouts_place(setting):
    predicted()
    layouts = sorted(kept(*LAYOUTS, setting, "forecast=f", "best=2"))
    assert layouts == ["patch2-w1"] * 2 + ["ring2"] * 2 + ["single"] * 2


def test_each_piece_of_work_and_number_of_ranks_has_its_own_best():
    sweep = "parallel=ulysses,ring", "degree=2,4", "workload.height=128,256"
    made, winners = MadeUp("f", "launcher=forecast", *sweep), []
    for point in made.points:
        small = point.labels["workload.height"] == 128
        wins = point.n_gpus == 1 or (point.labels["parallel"] == "ring") == small
        made.predict(point.id, (1 if wins else 1.1) * (1 if small else 4) / point.n_gpus)
        winners += [point.id] * wins
    found = planned(*sweep, "forecast=f", "best=1")
    assert [point for point, skipped in found.items() if not skipped] == winners


def test_a_baseline_runs_only_if_a_kept_point_needs_it(capsys):
    predicted("workload.height=128", too_large=("single",))
    found = planned("degree=1,2", "workload.height=128", "forecast=f")
    assert found == {"00-single": None, "01-ulysses2": None}

    SweepFolder("real").discard()
    found = planned("degree=2", "workload.height=128,256", "forecast=f")
    assert found["02-single"] == "the forecast leaves out every point that needs this baseline"
    assert found["03-ulysses2"] == "not in the forecast"
    assert "left out because they have no forecast: 03-ulysses2" in capsys.readouterr().out


def test_the_best_of_each_link_run(capsys):
    made = MadeUp("f", "launcher=forecast", *LAYOUTS, "launcher.link=nvlink,pcie")
    first = {"nvlink": "tensor", "pcie": "cfg"}
    for point in made.points:
        link = point.labels["launcher.link"]
        made.predict(point.id, (1 if point.labels["parallel"] == first[link] else 2) + 5 * (link == "pcie"))
    assert kept(*LAYOUTS, "forecast=f", "best=1") == ["single", "tensor2", "cfg2"]
    assert "the best 1 of each will run" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["f", "it's a, ${b} \\' 猫\\"])
def test_the_offered_command_plans_the_real_sweep(name):
    _, *argv = shlex.split(real_sweep.command(predicted("launcher.link=pcie", path=name).merge()))
    assert kept(*argv) == ["single", "ulysses2", "ring2", "patch2-w1"]


def test_the_offered_command_works_where_an_experiment_chose_the_launcher(tmp_path):
    own = {"launcher": "forecast", "launcher.link": "pcie", "out": "f", "dry_run": True}
    write_experiment(tmp_path / "conf", [{"parallel": ["ulysses", "ring"], "degree": 2}], own)
    argv = ["--config-dir", "conf", "experiment=test"]
    forecast = predicted().merge()
    forecast.folder.plan = replace(forecast.folder.plan, command=argv)
    assert main([*shlex.split(real_sweep.command(forecast))[1:], "best=1", "dry_run=true"]) == 0
    [real] = tmp_path.glob("sweeps/*")
    plan = SweepFolder(real).plan
    assert not plan.forecast and [p.id for p in plan.points if not p.skipped] == ["00-single", "02-ring2"]


@pytest.mark.parametrize(
    "argv, said",
    [
        (["forecast=nowhere"], "is not a sweep folder"),
        (["forecast=measured"], "forecast=measured is a real sweep"),
        (["forecast=unfinished"], "is not finished, with 1 point to go"),
        (["forecast=f", "degree=2", "workload.steps=3"], "they differ in workload.steps"),
        (
            ["forecast=f", "degree=4"],
            "they differ in parallel.ulysses, n_gpus",
        ),  # though the baseline is there
        (
            ["forecast=f", "degree=2", "parallel=cfg"],
            "no layout of this sweep to run; at best, forecast not to fit",
        ),
        (["forecast=f", "best=0"], "best=0 is out of range"),
        (["best=2"], "best=2 needs a forecast"),
        (["forecast=f", "launcher=forecast"], "leave out either it or launcher=forecast"),
        (["-m", "forecast=f", "best=1,2"], "best belongs to the whole sweep"),
    ],
)
def test_bad_input_is_one_line_and_makes_no_folder(argv, said, tmp_path, capsys):
    predicted()
    MadeUp("measured")
    MadeUp("unfinished", "launcher=forecast")
    assert main([*argv, "dry_run=true"]) == 2
    error = capsys.readouterr().err
    assert said in error and error.count("\n") == 1
    assert not (tmp_path / "sweeps").exists()
