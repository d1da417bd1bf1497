"""What a checkpoint's points default to, and that earlier folders still take them for the same points."""

import pytest

from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.growing.append import grow
from tests.support import plan
from tests.workloads.diffusion.models.local import config_of
from tests.workloads.diffusion.models.pipelines import edit_json
from workloads.spec import BadInput


@pytest.mark.parametrize(("published", "expected"), [(3.0, (8, 0)), (6.0, (50, 5))])
@pytest.mark.parametrize("override", [[], ["model.scheduler.shift=3.0"], ["model.scheduler.shift=6.0"]])
def test_z_image_turbo_is_told_by_the_scheduler_that_it_came_with(published, expected, override, copy_of):
    edit_json((folder := copy_of("z_image")) / "scheduler/scheduler_config.json", shift=published)
    workload = config_of("model=z_image", f"model.checkpoint={folder}", *override).workload
    assert (workload.steps, workload.guidance) == expected


def test_a_checkpoint_is_decoded_unless_its_vae_is_not_run(copy_of):
    sweep = "model=flux", f"model.checkpoint={(folder := copy_of('flux'))}", "cache=none,first_block"
    assert [point.config.workload.decode for point in plan(*sweep).points] == [True, True]
    edit_json(folder / "vae/config.json", _class_name="ConsistencyDecoderVAE")
    assert [point.config.workload.decode for point in plan(*sweep).points] == [False, False]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("transformer.qknorm", "not an argument of WanTransformer3DModel; did you mean qk_norm"),
        ("vae.foo", "not an argument of AutoencoderKLWan"),
        ("pipeline.boundary", "not an argument of WanPipeline; did you mean boundary_ratio"),
    ],
)
def test_a_key_that_diffusers_would_drop_is_refused(key, message):
    with pytest.raises(BadInput, match=f"model.{key} is {message}"):
        config_of("model=wan22_mini", "++model.transformer.eps=0.01", f"+model.{key}=1")


def test_append_finds_the_points_of_a_plan_from_before_these_keys_and_defaults(copy_of):
    edit_json((folder := copy_of("z_image")) / "scheduler/scheduler_config.json", shift=6.0)
    command = "model=z_image", f"model.checkpoint={folder}", "degree=1,2"
    stored = plan(*command)
    for config in (point.config for point in stored.points):
        config.workload.decode, config.model.variants = False, []
        for section, key in [("model", "lora_2"), ("model", "lora_scale_2"), ("workload", "prompt_field")]:
            config[section].pop(key, None)
    request = read_request(Composer(), command, multirun=True)
    grown = grow(stored, plan(*command), request).plan
    assert [point.id for point in grown.points] == [point.id for point in stored.points]
