"""The pictures and sizes of a pipeline's call."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import plan, rel_error
from tests.workloads.diffusion.models import pipelines
from tests.workloads.diffusion.models.local import config_of, rank_of
from workloads.pipeline.workload import Pipeline
from workloads.spec import BadInput


def test_wans_image_to_video_runs_with_what_is_installed(saved, tmp_path):
    net = saved.pipelines["wan"].transformer
    parts = saved.pipelines["wan"].components
    parts["transformer"] = pipelines.scrambled(
        type(net).from_config(net.config, in_channels=36, num_layers=1)
    )
    theirs = diffusers.WanImageToVideoPipeline(**parts)
    theirs.save_pretrained(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    picture.save(tmp_path / "a.png")

    call = {"prompt": "fox", "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    keys = [f"+workload.call.{name}={value}" for name, value in call.items()]
    config = config_of(
        "workload=pipeline", f"model.checkpoint={tmp_path}", *keys, f"+workload.call.image={tmp_path}/a.png"
    )
    ours = Pipeline(config, rank_of(config))
    ours.run()
    expected = theirs(image=picture, generator=torch.Generator().manual_seed(0), **call)[0]
    assert rel_error(ours.outputs()["output"], torch.as_tensor(expected)) < 1e-5


def test_each_path_of_a_list_is_loaded(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    pictures = [Image.fromarray(pixels) for pixels in values]
    pictures[0].save("a.png"), pictures[1].save("b.png")
    call = {"prompt": "fox", "height": 16, "width": 16, "num_inference_steps": 1, "max_sequence_length": 7}
    keys = [f"+workload.call.{name}={value}" for name, value in (call | {"image": "[a.png,b.png]"}).items()]
    config = config_of("workload=pipeline", f"model.checkpoint={saved.root / 'klein'}", *keys)
    monkeypatch.chdir(saved.root)

    ours = Pipeline(config, rank_of(config))
    ours.run()
    generator = torch.Generator().manual_seed(0)
    expected = saved.pipelines["klein"](image=pictures, generator=generator, output_type="np", **call)[0]
    assert rel_error(ours.outputs()["output"], torch.as_tensor(expected)) < 1e-5


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("image=[gone.png]", "workload.call.image=gone.png: no such file"),
        (f"mask_image={__file__}", "cannot be read as a picture"),
        ("num_inference_steps=1000000000", "num_inference_steps=1000000000 is over the limit of 10,000"),
        ("num_frames=1000000000", "raise it with max_frames="),
    ],
)
def test_a_bad_argument_is_refused_in_the_plan(argument, message):
    with pytest.raises(BadInput, match=message):
        plan("workload=pipeline", "workload.factory=mine:make", f"+workload.call.{argument}")
