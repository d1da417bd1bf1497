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
