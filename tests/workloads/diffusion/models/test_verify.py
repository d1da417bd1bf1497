"""`verify` passes our adapters, and catches those with a fault that every row of a sweep would share."""

import pytest

from launcher.cli import main
from tests.support import long_except
from tests.workloads.diffusion.models import cases

BROKEN = "model.adapter=tests.workloads.diffusion.models.broken"
SMALL = cases.size(64, 96, batch_size=2)
MODELS = cases.MINI | {"pixart": {"model": "pixart_mini"}, "wan22_5b": {"model": "wan22_5b_mini"}}


def verify(case, *more):
    given = [f"{key}={value}" for key, value in case.items()]
    return main(["verify", "device=cpu", f"workload.steps={cases.STEPS}", *given, *more])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_what_its_forward_pass_does(name, capsys):
    assert verify(MODELS[name] | SMALL | ({"workload.width": 64} if name == "dit" else {})) == 0
    assert "forward pass. The tolerance in float32" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", long_except(cases.SAVED, "flux", "sigma", "wan22"))
def test_a_checkpoint_gives_what_its_pipeline_does(name, saved, capsys):
    assert verify(cases.saved(saved.root, name)) == 0
    assert f"from that of {type(saved.pipelines[name]).__name__}." in " ".join(
        capsys.readouterr().out.split()
    )


def test_a_lora_and_another_scheduler_reach_both_sides(saved):
    assert verify(cases.with_lora(saved.root, "wan"), "model.scheduler.flow_shift=7.0") == 0


@pytest.mark.parametrize("fault", ["NoTextNorm", "NoMask"])
def test_a_fault_in_the_forward_pass_is_caught(fault, capsys):
    assert verify(MODELS["qwen"] | SMALL, f"{BROKEN}.{fault}") == 1
    assert capsys.readouterr().out.startswith("wrong  qwen_image_mini: the first prediction differs ")


def test_a_fault_in_guidance_is_caught_by_the_pipeline(saved):
    assert verify(cases.saved(saved.root, "qwen"), f"{BROKEN}.PlainGuidance") == 1


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.adapter=nowhere.Mine", "No module named 'nowhere'"),
        ("degree=2", "on one rank"),
        ("workload=attention", "workload=diffusion"),
        (f"{BROKEN}.NoForward", "define it, or give model.checkpoint"),
    ],
)
def test_what_cannot_be_verified_is_refused(override, said, capsys):
    case = {} if "workload=" in override else MODELS["flux"] | SMALL
    assert main(["verify", *(f"{key}={value}" for key, value in case.items()), override]) == 2
    assert said in capsys.readouterr().err
