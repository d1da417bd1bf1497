"""Which schedulers can step the patches of a latent apart."""

import json

import pytest

from tests.support import plan
from workloads.diffusion.catalog import shipped_models
from workloads.diffusion.scheduler_trial import try_scheduler
from workloads.diffusion.schedulers import ELEMENTWISE, needs_whole_latent
from workloads.spec import BadInput


@pytest.mark.parametrize(
    ("name", "settings", "steps", "noisy"),
    [
        ("CMStochasticIterativeScheduler", {}, 4, True),
        ("SCMScheduler", {}, 2, True),
        ("EulerAncestralDiscreteScheduler", {}, 4, True),
        ("LCMScheduler", {}, 4, True),
        ("DDPMScheduler", {}, 4, True),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}, 4, True),
        (
            "FlowMatchEulerDiscreteScheduler",
            {"stochastic_sampling": True, "use_dynamic_shifting": True},
            4,
            True,
        ),
        ("EulerDiscreteScheduler", {}, 4, False),
        ("HeunDiscreteScheduler", {}, 4, False),
        ("DEISMultistepScheduler", {}, 4, False),
    ],
)
def test_noise_is_told_by_behaviour(name, settings, steps, noisy):
    reason = needs_whole_latent({"_class_name": name, **settings}, steps)
    assert reason == (f"{name} draws noise for the whole latent at each step" if noisy else None)


def test_the_classes_that_are_taken_on_trust_pass_the_trial():
    shipped = {model.get("scheduler", {}).get("_class_name") for model in shipped_models().values()}
    assert shipped - {None} == set(ELEMENTWISE)
    assert [try_scheduler(json.dumps({"_class_name": name}), 4) for name in ELEMENTWISE] == [None] * 4


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("flux_mini", "FlowMatchHeunDiscreteScheduler"),
        ("qwen_image_mini", "DDIMScheduler"),
        ("flux2_mini", "EulerDiscreteScheduler"),
    ],
)
def test_a_scheduler_that_cannot_drive_the_model_is_refused_in_the_plan(model, name):
    with pytest.raises(
        BadInput, match=f"{name} cannot drive {model} .*its usual scheduler is FlowMatchEuler"
    ):
        plan(f"model={model}", f"model.scheduler={{_class_name:{name}}}")


def test_a_setting_that_fails_only_in_a_step_is_refused_too():
    with pytest.raises(BadInput, match=r"cannot drive dit_mini .*prediction_type.*check the keys"):
        plan("model=dit_mini", "++model.scheduler.prediction_type=velocity")


def test_pipefusion_is_skipped_for_such_a_scheduler():
    scheduler = "model.scheduler._class_name=CMStochasticIterativeScheduler"
    *_, point = plan("model=dit_mini", scheduler, "parallel=pipefusion", "degree=2").points
    assert "CMStochasticIterativeScheduler draws noise" in point.skipped
