"""What a batch job's set-up lines print of a secret, on a real Slurm."""

from tests.launcher.config.test_secrets import leaks
from tests.support import run_sweep


def test_a_job_that_dies_in_set_up_keeps_its_last_words_but_no_secret(slurm, tmp_path):
    setup = "launcher.setup=['set -x','true & wait','echo token $HF_TOKEN','wandb login typed-s3cr3t']"
    env = slurm.env | {"HF_TOKEN": "exported-s3cr3t"}
    sweep = run_sweep(tmp_path, "launcher=slurm", "device=cpu", setup, env=env)
    assert "the set-up line" in sweep.row()["reason"] and "ended with code 127" in sweep.row()["reason"]
    [log] = sweep.path.glob("jobs/*/task0.log")
    assert "token ***\n" in log.read_text() and leaks(sweep.path) == []
    assert "s3cr3t" not in sweep.process.stdout + sweep.process.stderr
