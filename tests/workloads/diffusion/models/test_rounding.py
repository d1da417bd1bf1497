"""In 16 bits, the tolerance follows a checkpoint's own rounding."""

import pytest

from tests.support import long, rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import config_of, rank_of
from workloads.diffusion.workload import Diffusion
from workloads.pipeline.workload import Pipeline
from workloads.spec import ONE_PASS


@pytest.mark.parametrize("split", cases.SENSITIVE, ids=cases.label)
def test_a_right_layout_of_a_sensitive_model_is_ok(split, saved, row_of):
    row = row_of(cases.sensitive(saved.root) | split)
    assert (row["status"], row["checked"]) == ("ok", True), row["reason"]
    assert ONE_PASS["bfloat16"] < row["first_step_rel_error"] < row["first_step_rounding"]


@pytest.mark.parametrize("every_model", [False, long(True)])
def test_every_broken_twin_is_still_wrong(saved, row_of, every_model):
    for case in cases.twins_in_bfloat16(saved.root, every_model):
        assert "first_step differs" in row_of(case)["reason"], case


def test_the_figure_is_near_the_distance_from_float32(saved):
    case, first_steps = cases.sensitive(saved.root) | {"workload.steps": 1}, {}
    for dtype in ("float32", "bfloat16"):
        config = config_of(*(f"{key}={value}" for key, value in (case | {"dtype": dtype}).items()))
        workload = Diffusion(config, rank_of(config))
        workload.run()
        first_steps[dtype] = workload.result["first_step"]
    distance = rel_error(first_steps["bfloat16"], first_steps["float32"])
    assert 0.7 < workload.rounding()["first_step"] / distance < 2


def test_a_whole_pipeline_measures_it_too(saved, row_of):
    call = {"height": 64, "width": 64, "num_inference_steps": 1, "output_type": "latent"}
    keys = "workload=pipeline", f"model.checkpoint={saved.root / 'sensitive'}", "dtype=bfloat16"
    config = config_of(*keys, *(f"+workload.call.{name}={value}" for name, value in call.items()))
    workload = Pipeline(config, rank_of(config))
    workload.run()
    error = row_of(cases.sensitive(saved.root) | cases.SENSITIVE[0])["first_step_rel_error"]
    assert 0.7 < workload.rounding()["first_step"] / error < 3


def test_random_weights_keep_the_planned_tolerance():
    config = config_of("model=flux_mini", "dtype=bfloat16", "workload.height=32")
    assert Diffusion(config, rank_of(config)).rounding() == {}
