"""What a user of Hydra already types works: experiments, primary configs, options and interpolations."""

import os
from unittest import mock

import pytest
import yaml

from launcher.cli import main
from results.store.folder import SweepFolder
from tests.support import plan
from workloads.spec import BadInput

SCRIPT = ("workload=script", f"workload.path={__file__}")
FILES = {
    "experiment/a.yaml": "# @package _global_\ndefaults: [override /parallel: ring]\nworkload: {steps: 3}\n"
    "tags: {from: a}\nhydra: {sweeper: {params: {degree: '2,4'}}}",
    "experiment/more/b.yaml": "# @package _global_\ndefaults: [/experiment/a]\nworkload: {steps: 5}\n"
    "tags: {from: b}",
    "nightly.yaml": "defaults: [_self_, model: flux_mini, experiment: null]\nseed: 7\n"
    "env: {HERE: '${hydra:runtime.cwd}', HF_TOKEN: not-for-the-screen}\n"
    "hydra: {mode: MULTIRUN, job: {chdir: true}, run: {dir: '${hydra.job.override_dirname}'}, "
    "sweep: {dir: 'multirun/${now:%Y}', subdir: '${hydra.job.num}'}}",
}


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, SHARDSWEEP_CONFIG_DIR=str(tmp_path / "conf")):  # a launcher adds secrets
        yield


def test_experiments_in_hydras_form_are_swept_and_told_apart():
    planned = plan("+experiment=a,more/b", "baseline=false")
    rows = [(point.id[3:], point.labels["workload.steps"], point.tags["from"]) for point in planned.points]
    assert rows == [("ring2", 3, "a"), ("ring4", 3, "a"), ("ring2", 5, "b"), ("ring4", 5, "b")]
    assert planned.swept == ["workload.steps"]


def test_a_primary_config_needs_no_entry_of_ours(tmp_path):
    assert main(["-cn", "nightly", "experiment=a", "degree=1,2", "dry_run=true"]) == 0
    (folder,) = tmp_path.glob("multirun/2*")
    config = SweepFolder(folder).plan.points[1].config
    assert (config["model"]["name"], config["seed"], config["parallel"]["ring"]) == ("flux_mini", 7, 2)
    assert config["env"]["HERE"] == str(tmp_path)


def test_info_and_package(capsys):
    assert main(["-cn", "nightly", "+experiment=a", "--info"]) == 0
    out = capsys.readouterr().out
    assert out.count("Defaults Tree") == 1 and "experiment: a" in out and "seed: 7" in out
    assert "not-for-the-screen" not in out
    batch = "workload.batch_size=${div:8,${n_gpus}}"
    assert main(["degree=4", batch, "--cfg", "job", "--resolve", "-p", "workload"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["batch_size"] == 2


def test_arithmetic_and_flags_give_a_script_its_arguments():
    arguments = "[--batch=${div:64,${n_gpus}},${flag:--amp,${workload.vars.amp}},${mul:0.1,${n_gpus},3}]"
    points = plan(*SCRIPT, "n_gpus=1,4", "+workload.vars.amp=true,false", f"workload.args={arguments}").points
    assert {" ".join(point.config["workload"]["args"]) for point in points} == {
        *("--batch=64 --amp 0.3", "--batch=64 0.3", "--batch=16 --amp 1.2", "--batch=16 1.2")
    }


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ([], "data2"),
        (["workload.implied_axes=[fsdp]"], "fsdp2"),
        (["parallel=ulysses"], "ulysses2"),
        (["workload.args=[${parallel.ulysses}]"], "ulysses2"),
    ],
)
def test_a_script_that_is_told_of_no_axis_is_data_parallel(overrides, layout):
    assert plan(*SCRIPT, "degree=2", *overrides).points[1].id == f"01-{layout}"


def test_a_tag_labels_every_point_and_changes_no_config():
    tagged, untagged = plan("degree=2", "+tags.build=1.10").points, plan("degree=2").points
    assert [point.tags for point in tagged] == [{"build": "1.10"}] * 2
    assert [point.config for point in tagged] == [point.config for point in untagged]


def test_a_secret_in_a_tag_is_not_stored(tmp_path):
    assert main(["+tags.api_key=not-for-the-disk", "dry_run=true", "out=a"]) == 0
    assert not any("not-for-the-disk" in file.read_text() for file in tmp_path.glob("a/*.[cj]s*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["n_gpus=4", "seed=${div:6,${n_gpus}}"], "seed: div must give a whole number, and 6 / 4"),
        (["seed=${mul:2,two}"], "mul takes numbers"),
        (["+env.A=${flag:-x,maybe}"], "needs true or false"),
        (["+env.A=${hydra:runtime.output_dir}"], "point_dir"),
        (["+tags.a=1,2"], "makes no new point"),
        (["hydra.launcher.partition=gpu"], "need hydra/launcher=submitit_slurm"),
        (["hydra/launcher=submitit_slurm", "launcher=local"], "contradicts launcher=local"),
        (["hydra/launcher=joblib"], "submitit_local, submitit_slurm"),
        (["hydra=x"], "hydra is not supported"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher=3"], "hydra.launcher is not supported"),
        (["hydra.sweeper.n_trials=9"], "shardsweep tune"),
    ],
)
def test_bad_input_names_its_cause(overrides, message):
    with pytest.raises(BadInput, match=message):
        plan(*overrides)
