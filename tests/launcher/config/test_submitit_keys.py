"""The keys of Hydra's submitit launcher become our keys, and ask Slurm for what the real plugin asks."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys

import pytest

from launcher.cli import main
from tests.support import plan
from workloads.spec import BadInput

SLURM = "hydra/launcher=submitit_slurm"
SHARED = """\
    partition: gpu
    account: 2024_01
    qos: high
    constraint: h100|a100
    exclude: node[1-2]
    comment: a sweep
    timeout_min: 90
    setup: [module load cuda]
    additional_parameters: {mail-type: FAIL, mail_user: a@b.org, exclusive: true}
"""
# The plugin's keys for one job, and the number of GPUs that they come to.
SIZES = {
    "a task for each GPU": ("nodes: 2, tasks_per_node: 4, gpus_per_node: 4, cpus_per_task: 6, mem_gb: 64", 8),
    "one task a node": ("gres: 'gpu:h100:2,tmp:10G', cpus_per_task: 16, mem_per_cpu: 4G", 2),
    "GPUs by task": ("tasks_per_node: 2, gpus_per_task: 1, cpus_per_gpu: 3, mem_per_gpu: 20G", 2),
}
APP = "import hydra\nhydra.main('conf', 'config', version_base='1.3')(lambda config: None)()\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def launchers(*overrides, config_dir=None):
    return [point.config["launcher"] for point in plan(*overrides, config_dir=config_dir).points]


def resources(script):
    """Return a script's sbatch options, with what is counted by task turned into totals for a node."""
    lines = re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.M)
    options = {name: "".join(shlex.split(value)) for name, value in lines}
    tasks = int(options.pop("ntasks-per-node"))
    if "gpus-per-task" in options:
        options["gpus-per-task"] = tasks * int(options["gpus-per-task"])
    if "cpus-per-gpu" in options:
        options["cpus"] = int(options.pop("cpus-per-gpu")) * options["gpus-per-task"]
    else:
        options["cpus"] = tasks * int(options.pop("cpus-per-task"))
    if "mem" in options:
        options["mem"] = options["mem"].removesuffix("B")
    about_logs_and_requeueing = {"job-name", "output", "error", "wckey", "signal", "requeue"}
    return {name: value for name, value in options.items() if name not in about_logs_and_requeueing}


@pytest.mark.parametrize("size", SIZES)
def test_we_ask_sbatch_for_what_the_real_plugin_asks(size, tmp_path, monkeypatch):
    if not list(importlib.metadata.distributions(name="hydra-submitit-launcher")):
        pytest.skip("needs hydra-submitit-launcher, from the dev extra")
    keys, gpus = SIZES[size]
    header = "defaults: [_self_, override hydra/launcher: submitit_slurm]\nhydra:\n  launcher:\n"
    sized = "".join(f"    {line}\n" for line in keys.split(", "))
    write(tmp_path / "conf/config.yaml", header + SHARED.replace("2024_01", "ours") + sized)
    for command in ("srun", "sbatch"):  # this sbatch keeps the script, and takes no job
        write(tmp_path / "bin" / command, '#!/bin/sh\ncp "$1" theirs.sh; exit 1\n').chmod(0o755)
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    subprocess.run([sys.executable, write(tmp_path / "app.py", APP), "-m"], env=env, capture_output=True)
    theirs = (tmp_path / "theirs.sh").read_text()

    assert main(["-cd", "conf", f"n_gpus={gpus}", "baseline=false", "dry_run=true", "out=ours"]) == 0
    (ours,) = (file.read_text() for file in tmp_path.glob("ours/jobs/*/sbatch.sh"))
    assert resources(ours) == resources(theirs)
    assert len(resources(ours)) > 12
    assert "\nmodule load cuda\n" in ours and "\nmodule load cuda\n" in theirs


FILES = {
    "site": (
        "site/ours.yaml",
        "defaults: [override /hydra/launcher: submitit_slurm]\nlauncher: {point_s: 9}\nhydra:\n  launcher:\n",
        ["site=ours"],
    ),
    "option of the group": (
        "hydra/launcher/ours.yaml",
        "    defaults: [submitit_slurm]\n",
        ["hydra/launcher=ours"],
    ),
    "copy of the plugin's config": (
        "hydra/launcher/ours.yaml",
        "    _target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher\n"
        "    submitit_folder: ${hydra.sweep.dir}/.submitit/%j\n    name: ${hydra.job.name}\n"
        "    nodes: 1\n    tasks_per_node: 1\n    mem_gb: null\n    stderr_to_stdout: false\n",
        ["hydra/launcher=ours"],
    ),
}


@pytest.mark.parametrize("form", FILES)
def test_the_files_that_people_have_are_translated(form, tmp_path):
    name, start, overrides = FILES[form]
    write(tmp_path / name, start + SHARED)
    (launcher,) = launchers(
        *overrides, "hydra.launcher.qos=low", "launcher.partition=debug", config_dir=tmp_path
    )
    assert [launcher[key] for key in ("name", "account", "time")] == ["slurm", "2024_01", 90]
    assert (launcher["qos"], launcher["partition"]) == ("low", "debug")
    assert launcher["sbatch"]["mail-user"] == "a@b.org" and launcher["exclusive"] is True


def test_the_command_line_can_run_a_slurm_file_locally(tmp_path):
    write(
        tmp_path / "experiment/ours.yaml", FILES["site"][1].replace("launcher: {point_s: 9}\n", "") + SHARED
    )
    for choice in ("launcher=local", "hydra/launcher=submitit_local"):
        assert launchers("+experiment=ours", choice, config_dir=tmp_path)[0]["name"] == "local"


def test_the_plan_shows_the_translation(capsys, tmp_path):
    keys = ["hydra.launcher.mem_gb=8", "hydra.launcher.signal_delay_s=9", "hydra.launcher.timeout_min=240"]
    assert main([SLURM, *keys, f"hydra.sweep.dir={tmp_path}/here", "dry_run=true"]) == 0
    out = capsys.readouterr().out
    assert "hydra.launcher.mem_gb=8 -> launcher.mem=8G\n" in out
    assert "hydra.launcher.signal_delay_s=9 -> no effect\n" in out
    assert "hydra.launcher.timeout_min=240 -> launcher.time=240, timeout=14280\n" in out
    assert (tmp_path / "here/plan.json").exists()


def test_smaller_points_ask_for_less_and_share_one_baseline():
    assert (
        len(launchers(SLURM, "degree=2,8", "hydra.launcher.nodes=2", "hydra.launcher.gpus_per_node=4")) == 3
    )
    by_point = launchers(SLURM, "degree=2,4", "hydra.launcher.gpus_per_node=${n_gpus}")
    assert [launcher["gpus_per_node"] for launcher in by_point] == [1, 2, 4]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("nodes=2", "nodes=2 contradicts the largest point, whose n_gpus=4 takes 1 × 4"),
        ("nodes=1 gpus_per_node=2", "nodes=1 contradicts .* takes 2 × 2"),
        ("tasks_per_node=8", "tasks_per_node=8 contradicts"),
        ("tasks_per_node=2 gpus_per_node=4", "tasks_per_node=2 contradicts"),
        ("gres=gpu:2 gpus_per_node=4", "given twice"),
        ("tasks_per_node=0", "1 or more"),
        ("timeout_min=soon", "timeout_min.*Integer"),
        ("partiton=gpu", "did you mean hydra.launcher.partition"),
        ("partition=a,b", "cannot be swept"),
        ("additional_parameters={ntasks:4}", "use launcher.gpus_per_node"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        plan(SLURM, "degree=4", *(f"hydra.launcher.{line}" for line in overrides.split()))


@pytest.mark.parametrize("shorter", ["launcher.time=20", "+hydra.launcher.additional_parameters.time=20"])
def test_a_time_limit_that_is_overridden_sets_no_timeout(shorter):
    (point,) = plan(SLURM, "hydra.launcher.timeout_min=600", shorter).points
    assert (str(point.config["launcher"]["time"]), point.config["timeout"]) == ("20", 1800)
