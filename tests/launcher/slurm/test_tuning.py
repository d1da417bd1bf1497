"""`tune` on a real Slurm."""

import signal

import pytest

import shardsweep
from tests.launcher.harness import background, wait_until
from tests.launcher.search.test_real import script
from tests.support import launcher
from workloads.deploy import recipe

SLURM = ("launcher=slurm", "device=cpu")
pytestmark = pytest.mark.long


def test_an_interrupted_search_follows_its_queued_job_and_repeats_no_run(slurm, tmp_path):
    command = *script(tmp_path, "1,2,4,8,16,24,32,48,64,128"), *SLURM
    with background(*command, env=slurm.env) as process:
        wait_until(lambda: any(tmp_path.glob("tuned/points/*/rank0.json")))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    done = launcher(*command, env=slurm.env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert recipe.read(tmp_path / "tuned/recipe.yaml").overrides == ["+workload.vars.batch=64"]
    assert not (tmp_path / "tuned/attempts").exists()


def test_a_budget_cancels_the_job(slurm, tmp_path):
    done = launcher(*script(tmp_path, "0"), *SLURM, "--budget=20s", cwd=tmp_path, env=slurm.env, timeout=120)
    assert done.returncode == 1 and "cut it short" in done.stdout, done.stdout + done.stderr
    assert list(shardsweep.load(tmp_path / "tuned")["status"]) == ["cancelled"]
    wait_until(lambda: not slurm.run("squeue", "--noheader").strip())


def test_a_job_of_one_rank_forecasts_the_layouts(slurm, tmp_path):
    command = "tune", *SLURM, "workload.steps=2", "repeats=1", "n_gpus=4", f"out={tmp_path}/tuned"
    done = launcher(*command, env=slurm.env)
    assert "1 node × 1 rank, 10 points" in done.stdout and not done.stderr, done.stdout + done.stderr
    forecast = shardsweep.load(tmp_path / "tuned/forecast")
    assert set(forecast["status"]) == {"ok"}
    fastest = forecast.query("n_gpus == 4").nsmallest(3, "forecast_latency_s")["point"]
    ran = shardsweep.load(tmp_path / "tuned").query("n_gpus == 4 and repeats == 1")["point"]
    assert {point[3:] for point in ran} == {point[3:] for point in fastest}

    again = launcher(*command, env=slurm.env)
    assert again.returncode == done.returncode and "Submitted" not in again.stdout
