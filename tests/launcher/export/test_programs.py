"""Exported programs, run by their own torchrun line, against the outputs that their rows saved."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from results.store.folder import SweepFolder
from tests.launcher.export.rows import export, launch_line
from tests.support import ONCE, ROOT, long_except, rel_error, run_grids
from tests.workloads.diffusion.models import loras, pipelines
from tests.workloads.diffusion.models.cases import SAVED, layout, size

TEXT = '-a "red" fox\'s\n$(false)'
NAMES = ["flux", "sd3", "wan", "sigma", "dit", "wan22", "checkpoint", "factory"]
QUICK = ["flux", "wan22", "checkpoint", "factory", "flux-diffusers", "factory-diffusers"]
BY_DIFFUSERS = ["flux-diffusers", "factory-diffusers"]  # it has no ring on a CPU


def cases(root):
    """Each uses what the others do not, and all take two ranks."""
    made = pipelines.save_all(root)
    flux = made["flux"]
    save_file(pipelines.scrambled(flux.transformer).state_dict(), root / "tuned.safetensors")
    clip = {"text_encoder.text_model.encoder.layers.0.self_attn.v_proj": (8, 8)}
    for_text = {key: x for name, sizes in clip.items() for key, x in loras.pair(name, *sizes).items()}
    files = [
        loras.save(root / f"{n}.safetensors", loras.everywhere(flux.transformer) | for_text) for n in "ab"
    ]
    pipelines.scrambled(made["wan"].transformer).save_pretrained(root / "tuned")
    config = peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False)
    peft.get_peft_model(made["sigma"].transformer, config).save_pretrained(root / "peft")
    high, low = (
        loras.save(root / f"{n}.safetensors", loras.everywhere(made["wan"].transformer)) for n in "hl"
    )

    own = {
        "flux": layout(ulysses=2, vae=True)
        | size(16, 12, text_tokens=8)  # gloo cannot gather uneven shares, as diffusers would
        | {"model.transformer_from": str(root / "tuned.safetensors"), "workload.vae_tile": 8}
        | {"model.lora": [[str(file) for file in files]], "model.lora_scale": [[0.5, -0.25]]},
        "sd3": layout(cfg=2) | {"workload.negative_prompt": "fox", "model.scheduler.shift": 1.5},
        "wan": layout(ring=2)
        | {"cache": "taylor", "cache.warmup_steps": 2}
        | {"model.transformer_from": str(root / "tuned"), "workload.vae_tile": 64},
        "sigma": layout(tensor=2)
        | {"model.scheduler._class_name": "DDIMScheduler", "+model.scheduler.clip_sample": False}
        | {"model.lora": str(root / "peft"), "model.lora_scale": 0.5},
        "dit": layout(ulysses=2, fsdp=True),
        "wan22": layout(cfg=2)
        | {"model.lora": str(high), "model.lora_2": str(low), "model.lora_scale_2": 0.5},
    }
    common = {"workload.steps": 3, "workload.decode": True, "workload.prompt": TEXT}
    grids = [SAVED[name] | common | {"model.checkpoint": str(root / name)} | own[name] for name in own]
    call = {"height": 20, "width": 12, "num_inference_steps": 2, "max_sequence_length": 7}
    whole = {"workload": "pipeline"} | {f"+workload.call.{name}": value for name, value in call.items()}
    return [
        *grids,
        whole
        | layout(ring=2, vae=True)
        | {"model.checkpoint": str(root / "schnell"), "workload.vae_tile": 8},
        whole | layout(tensor=2) | {"workload.factory": "tests.launcher.export.factory:make"},
    ]


@pytest.fixture(scope="module")
def ran(tmp_path_factory, long_run):
    root = tmp_path_factory.mktemp("export")
    common = ONCE | {"dtype": "float32", "seed": 7, "+env.FROM_THE_ROW": "a b"}
    grids = {name: grid for name, grid in zip(NAMES, cases(root), strict=True) if long_run or name in QUICK}
    sweep = run_grids(root, list(grids.values()), common, "baseline=false")
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    points = dict(zip(grids, (point.id for point in SweepFolder(sweep.path).plan.points), strict=True))
    points |= {name: points[name.partition("-")[0]] for name in BY_DIFFUSERS}
    for name, point in points.items():
        done = export(sweep.path, point, "diffusers" if name in BY_DIFFUSERS else "python")
        left = "warning: Not carried: parallel.vae=true.\n" if name == "flux-diffusers" else ""
        assert (done.status, done.error) == (0, left)
        (root / "programs" / name).mkdir(parents=True)
        (root / "programs" / name / "generate.py").write_text(done.text)

    shutil.copy(Path(__file__).with_name("run_all.py"), root / "programs/generate.py")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env = os.environ | env | {"PET_LOCAL_ADDR": "127.0.0.1"}
    command = ["bash", "-c", launch_line(done.text)]
    process = subprocess.run(
        command, cwd=root / "programs", env=env, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr[-6000:]
    return SimpleNamespace(sweep=sweep, points=points, programs=root / "programs")


@pytest.mark.parametrize("name", long_except(NAMES[:6], *QUICK))
def test_every_rank_ends_with_the_rows_latent(name, ran):
    expected = ran.sweep.tensors(ran.sweep.row(point=ran.points[name]))["output"]
    for rank in range(2):
        latent = torch.load(ran.programs / name / f"latent{rank}.pt")[:2]  # DiT steps both branches
        if name == "flux":
            latent = diffusers.FluxPipeline._unpack_latents(latent, 16, 12, 2)
        assert rel_error(latent, expected) < 1e-4


@pytest.mark.parametrize("name", long_except(NAMES + BY_DIFFUSERS, *QUICK))
def test_the_program_saves_the_rows_picture(name, ran):
    theirs = np.asarray(Image.open(ran.sweep.path / ran.sweep.row(point=ran.points[name])["image"]), int)
    ours = np.asarray(
        Image.open(ran.programs / name / ("video-0-0002.png" if "wan" in name else "image-0.png"))
    )
    assert theirs.std() > 10
    assert np.abs(ours - theirs).max() <= 1


@pytest.mark.parametrize("name", long_except(["sigma", "dit", "wan22"], *QUICK))
def test_a_device_gets_no_more_of_the_transformer_than_the_row_held(name, ran):
    moved = int((ran.programs / name / "moved0.txt").read_text())
    assert 0 < moved <= ran.sweep.row(point=ran.points[name])["weight_bytes"]


@pytest.mark.parametrize("name", ["factory", "factory-diffusers"])
def test_a_factorys_pipeline_is_moved_after_the_split(name, ran):
    whole = sum(weight.nbytes for weight in pipelines.flux(True).transformer.parameters())
    assert int((ran.programs / name / "moved0.txt").read_text()) < 0.9 * whole


def test_a_factory_is_refused_by_an_engine_that_loads_checkpoints(ran):
    assert "cannot call workload.factory" in export(ran.sweep.path, ran.points["factory"], "sglang").error


def test_a_pipelines_defaults_are_written_out_for_another_engine(ran):
    text = export(ran.sweep.path, ran.points["checkpoint"], "sglang").text
    assert "--embedded-cfg-scale 3.5" in text
    assert "--prompt 'a red circle above a blue square'" in text
