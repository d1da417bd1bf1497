"""Searches on real ranks."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import shardsweep
from tests.support import ROOT, launcher
from tests.workloads.diffusion.models import pipelines
from workloads.deploy import recipe

PROGRAM = """\
import sys, time
batch = int(sys.argv[1])
if batch == 0:
    time.sleep(600)
if batch > 64:
    raise MemoryError
print("rate", batch / (batch + 16))
"""


def script(folder, batches):
    (folder / "train.py").write_text(PROGRAM)
    program = "workload=script", f"workload.path={folder}/train.py", "workload.args=[${workload.vars.batch}]"
    figures = "+workload.patterns.rate='rate (.+)'", "workload.objective=rate:max"
    return "tune", *program, f"+workload.vars.batch={batches}", *figures, f"out={folder}/tuned"


def test_a_program_is_tuned_by_its_objective(tmp_path):
    done = launcher(*script(tmp_path, "16,64,128"), "--max-latency=1min", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert recipe.read(tmp_path / "tuned/recipe.yaml").overrides == ["+workload.vars.batch=64"]
    assert list(shardsweep.load(tmp_path / "tuned")["status"]) == ["ok", "ok", "oom"]
    assert list(shardsweep.pick(tmp_path / "tuned", across="workload.vars")["rate"]) == [0.8]


def test_a_memory_limit_needs_a_program_that_reports_its_memory(tmp_path):
    done = launcher(*script(tmp_path, "16"), "--max-memory=70GB", cwd=tmp_path)
    assert done.returncode == 2 and "+workload.patterns.peak_memory_bytes=" in done.stderr


@pytest.mark.long
def test_the_rows_of_an_earlier_search_compete(tmp_path):
    command = script(tmp_path, "range(1,40)")
    assert launcher(*command, "--budget=1h", cwd=tmp_path).returncode == 0
    for batch in (7, 19, 30):  # twelve runs are unlikely to meet all of these
        rate = batch / (batch + 16)
        done = launcher(*command, f"--max=rate={rate + 1e-6}", cwd=tmp_path)
        assert "The search tried 39 of 39" in done.stdout and "to run" not in done.stdout
        assert recipe.read(tmp_path / "tuned/recipe.yaml").overrides == [f"+workload.vars.batch={batch}"]


@pytest.mark.long
def test_runs_of_an_edited_program_are_not_compared_with_earlier_ones(tmp_path):
    assert launcher(*script(tmp_path, "16"), cwd=tmp_path).returncode == 0
    command = script(tmp_path, "16,32")
    (tmp_path / "train.py").write_text(PROGRAM.replace("+ 16", "+ 1"))
    done = launcher(*command, cwd=tmp_path)
    assert done.returncode == 2 and "train.py changed between the runs" in done.stderr


@pytest.mark.long
def test_a_budget_of_gpu_hours_ends_a_run_that_is_under_way(tmp_path):
    done = launcher(*script(tmp_path, "0"), "--budget=0.001gpuh", cwd=tmp_path, timeout=120)
    assert done.returncode == 1 and "cut it short" in done.stdout, done.stdout + done.stderr
    assert list(shardsweep.load(tmp_path / "tuned")["status"]) == ["cancelled"]


DEPLOY = """\
import sys, diffusers, torch, shardsweep
pipe = diffusers.FluxPipeline.from_pretrained(sys.argv[1] + "/flux")
pipe = shardsweep.parallelize(pipe, recipe=sys.argv[1] + "/tuned/recipe.yaml")
[image] = pipe("a red fox", generator=torch.Generator().manual_seed(0)).images
image.save(f"{sys.argv[1]}/deployed{torch.distributed.get_rank()}.png")
"""


@pytest.mark.long
def test_the_recipe_reproduces_the_winners_picture(tmp_path):
    pipelines.save_all(tmp_path)
    (tmp_path / "prompts.txt").write_text("a red fox\na fox\n")
    model = "model=flux", f"model.checkpoint={tmp_path}/flux", f"workload.prompts={tmp_path}/prompts.txt"
    size = "workload.height=16", "workload.width=12", "workload.text_tokens=8", "dtype=float32", "device=cpu"
    lossy = (
        "workload.steps=6",
        "+reference.workload.steps=8",
        "cache=taylor",
        "cache.interval=2",
        "--min-psnr=1",
    )
    done = launcher(
        "tune", *model, *size, *lossy, "parallel=ulysses,ring", "degree=2", f"out={tmp_path}/tuned"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (tmp_path / "deploy.py").write_text(DEPLOY)
    torchrun = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    subprocess.run([sys.executable, "-m", *torchrun, tmp_path / "deploy.py", tmp_path], cwd=ROOT, check=True)

    def difference(image):
        deployed = np.asarray(Image.open(tmp_path / "deployed0.png"), int)
        return np.abs(deployed - np.asarray(Image.open(tmp_path / "tuned" / image))).max()

    table = shardsweep.load(tmp_path / "tuned").set_index("point")
    winner = table.loc[recipe.read(tmp_path / "tuned/recipe.yaml").point]
    assert winner["checked"] and difference(winner["image"]) <= 1
    assert difference(table.loc[winner["reference"], "image"]) > 1
