"""Weights and pictures that are replaced at the same path."""

import copy
import shutil

import pytest
import torch

from results.store import code
from tests.support import ONCE, launcher, plan, rel_error, run_sweep
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import output_of, prepared, rank_of
from tests.workloads.diffusion.models.loras import everywhere, save
from tests.workloads.diffusion.models.pipelines import scrambled
from tests.workloads.diffusion.models.reference import generate
from tests.workloads.pipeline.cases import picture
from workloads.diffusion.workload import Diffusion
from workloads.registry import config_of, spec_of
from workloads.runtime import contents


def retrain(pipeline, part, folder):
    shutil.rmtree(folder / part)
    scrambled(getattr(pipeline, part)).save_pretrained(folder / part)


@pytest.mark.long
def test_rows_of_a_replaced_lora_are_not_compared_until_all_have_run_again(saved, tmp_path):
    net = saved.pipelines["flux"].transformer
    lora = save(tmp_path / "lora.safetensors", everywhere(net))
    keys = cases.saved(saved.root, "flux") | ONCE | {"dtype": "float32", "workload.steps": cases.STEPS}
    command = ["-m", *(f"{key}={value}" for key, value in keys.items()), f"model.lora={lora}"]
    baseline = run_sweep(tmp_path, *command).row()["point"]

    save(lora, everywhere(net))
    idle_cache = "cache=none,first_block", "cache.threshold=1e-9"
    grown = run_sweep(tmp_path, *command, *idle_cache, "degree=1,2", "append=true")
    split, cached = {"n_gpus": 2, "cache.name": "none"}, {"n_gpus": 1, "cache.name": "first_block"}
    row = grown.row(split)
    assert (row["status"], row["checked"]) == ("ok", False)
    assert "not compared" in row["reason"] and str(lora) in row["reason"]
    assert grown.rows(split)["speedup"].isna().all()
    assert grown.rows(cached)["worst_psnr_db"].isna().all()

    assert launcher("resume", grown.path, "--retry", baseline).returncode == 0
    del grown.table
    assert grown.row(split)["checked"] and grown.row(split)["rel_error"] < 2e-5
    assert grown.row(cached)["worst_psnr_db"] > 90  # so both were decoded, though no key asks for it


@pytest.mark.parametrize("part", ["transformer", "text_encoder_2", "lora", "single file"])
def test_a_warm_rank_loads_what_is_there_now(part, saved, copy_of, tmp_path):
    pipeline, folder = copy.deepcopy(saved.pipelines["flux"]), copy_of("flux")
    file, more = tmp_path / "a.safetensors", []
    if part == "lora":
        more = [f"model.lora={save(file, everywhere(pipeline.transformer))}"]
    if part == "single file":
        more = [f"model.transformer_from={save(file, pipeline.transformer.state_dict())}"]
    config = prepared(saved, "flux", f"model.checkpoint={folder}", *more)
    earlier = Diffusion(config, warm := rank_of(config))
    before = earlier.fingerprints()

    if part == "lora":
        pipeline.load_lora_weights(save(file, everywhere(pipeline.transformer)))
    elif part == "single file":
        save(file, scrambled(pipeline.transformer).state_dict())
    else:
        retrain(pipeline, part, folder)
    assert rel_error(output_of(config, warm), generate("flux", pipeline)[0]) < 1e-4
    assert code.differing(before, earlier.fingerprints()) == [str(file if more else folder / part)]


def test_a_pipelines_parts_and_pictures_are_digested_and_nothing_else_in_its_folder(saved, copy_of):
    folder = copy_of("flux")
    for name in "ab":
        picture().save(folder / f"{name}.png")
    images = f"+workload.call.image=[{folder}/a.png,{folder}/b.png]"
    config = config_of(plan("workload=pipeline", f"model.checkpoint={folder}", images).points[0])

    def digests():
        return {name: contents.digest(path) for name, path in spec_of(config).input_files(config).items()}

    before = digests()
    torch.save({}, folder / "optimizer.pt")
    picture().rotate(90).save(folder / "b.png")
    retrain(copy.deepcopy(saved.pipelines["flux"]), "vae", folder)
    assert code.differing(before, digests()) == [str(folder / "b.png"), str(folder / "vae")]
