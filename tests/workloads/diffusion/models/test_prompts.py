"""The negative prompt, files of prompts, and what a warm rank holds while it encodes a new prompt."""

import weakref

import numpy as np
import pytest
from PIL import Image

from tests.support import plan, rel_error
from tests.workloads.diffusion.models.cases import NEGATIVE
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from tests.workloads.diffusion.models.reference import generate
from workloads.diffusion.loading import text_encoders
from workloads.diffusion.spec import DiffusionSpec
from workloads.diffusion.workload import Diffusion


@pytest.mark.parametrize("name", ["sigma", "sd3", "wan"])
def test_a_negative_prompt_gives_what_the_pipeline_gives(name, saved):
    configs = prepared(saved, name), prepared(saved, name, f"workload.negative_prompt='{NEGATIVE}'")
    warm = rank_of(configs[0])
    without, ours = (output_of(config, warm) for config in configs)
    assert rel_error(ours, generate(name, saved.pipelines[name], negative_prompt=[NEGATIVE] * 2)[0]) < 1e-4
    assert rel_error(ours, without) > 1e-2


@pytest.mark.parametrize("model", ["pixart_mini", "sd3_mini", "wan_mini"])
def test_with_seeded_text_a_negative_prompt_equal_to_the_prompt_cancels_guidance(model):
    small = f"model={model}", "model.transformer.num_layers=2", "workload.height=32", "workload.steps=2"
    unguided, guided, cancelled = (
        output_of(config_of(*small, "workload.prompt=fox", *more))
        for more in (["workload.guidance=1"], [], ["workload.negative_prompt=fox"])
    )
    assert rel_error(cancelled, unguided) < 1e-4
    assert rel_error(guided, unguided) > 1e-2


def test_a_negative_prompt_is_dropped_where_no_branch_would_read_it():
    swept = "model=sd3_mini,flux_mini,dit_mini", "workload.guidance=1,3", "workload.negative_prompt=a,b"
    kept = [(p.labels["model"], p.config["workload"]["negative_prompt"]) for p in plan(*swept).points]
    assert [point for point in kept if point[1]] == [("sd3_mini", "a"), ("sd3_mini", "b")]
    assert len(kept) == 7


def test_no_transformer_is_held_while_a_second_prompt_is_encoded(saved, monkeypatch):
    first, second = (prepared(saved, "wan", f"workload.prompt={prompt}") for prompt in ("fox", "red"))
    warm = rank_of(first)
    net = weakref.ref(Diffusion(first, warm).model.net)
    assert Diffusion(first, warm).model.net is net()

    held, load = [], text_encoders.load
    monkeypatch.setattr(text_encoders, "load", lambda *args: held.append(net() is not None) or load(*args))
    reloaded = Diffusion(second, warm).model.net
    assert Diffusion(first, warm).model.net is reloaded, "the first prompt is still encoded"
    assert held == [False]


@pytest.mark.parametrize("name", ["sigma", "flux"])
def test_a_file_of_prompts_gives_the_pipelines_pictures_and_loads_the_encoders_once(
    name, saved, tmp_path, monkeypatch
):
    prompts = ["fox", NEGATIVE, "red fox"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    default = f"workload.prompt='{prompts[0]}'"
    config = prepared(
        saved, name, default, f"workload.prompts={tmp_path}/prompts.txt", "workload.decode=true"
    )
    loads, load = [], text_encoders.load
    monkeypatch.setattr(text_encoders, "load", lambda *args: loads.append(1) or load(*args))
    workload = Diffusion(config, rank_of(config, directory=(directory := tmp_path / "points/0")))
    workload.run()
    workload.outputs()
    assert workload.columns([1.0])["image"] == "points/0/image.png" and len(loads) == 1
    for number, prompt in enumerate(prompts):
        pixels = generate(name, saved.pipelines[name], prompts=[prompt] * 2)[1][1]
        ours = np.asarray(Image.open(directory / f"image-{2 * number + 1}.png")) / 255
        assert np.abs(ours - pixels).max() < 0.6 / 255


def test_a_point_planned_before_the_newer_keys_runs(saved):
    config = prepared(saved, "wan")
    del config["workload"]["negative_prompt"]
    for key in ("lora", "lora_scale", "transformer_from"):
        del config["model"][key]
    DiffusionSpec.fetch(config)
    assert rel_error(output_of(config), generate("wan", saved.pipelines["wan"])[0]) < 1e-4
