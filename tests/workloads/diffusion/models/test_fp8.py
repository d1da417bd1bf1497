"""`quantize=fp8` as a CPU emulates it: against diffusers with rounded layers, and under each strategy."""

import copy

import pytest
import torch

import shardsweep
from launcher.cli import main
from tests.support import plan, rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import config_of, prepared, rank_of
from tests.workloads.diffusion.models.reference import generate
from tests.workloads.diffusion.models.rounding import e4m3, round_weights
from workloads.diffusion.workload import Diffusion
from workloads.quantizing import fp8
from workloads.spec import BadInput


def test_a_layer_rounds_each_row_by_its_own_size():
    torch.manual_seed(0)
    layer = torch.nn.Linear(48, 32).requires_grad_(False)
    layer.weight *= torch.logspace(-6, 3, 32)[:, None]
    x = torch.randn(5, 48) * torch.logspace(-7, 0, 48) * torch.tensor([0, 1e-9, 1, 447, 1e9])[:, None]
    expected = e4m3(x) @ e4m3(layer.weight).T + layer.bias
    torch.testing.assert_close(fp8.Linear(layer)(x), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "name", ["sigma", "dit", "flux", "sd35", "wan", "qwen", "flux2", "z_image", "hunyuan"]
)
def test_one_rank_gives_what_diffusers_does_with_rounded_weights(saved, name):
    """Activations stay unrounded: one that falls the other way by chance would part the two sides."""
    pipeline = copy.deepcopy(saved.pipelines[name])
    untouched = generate(name, pipeline)[0]
    round_weights(pipeline.transformer)
    expected = generate(name, pipeline)[0]
    config = prepared(saved, name, "quantize=fp8", "baseline=false")
    workload = Diffusion(config, rank_of(config))
    with fp8.weights_only(workload.model.net):
        workload.run()
    assert rel_error(workload.result["output"], expected) < 1e-4 and rel_error(untouched, expected) > 1e-3
    workload.run()
    assert rel_error(workload.result["output"], expected) > 1e-3


def test_the_blocks_weights_take_half_of_bfloat16s_bytes():
    def block_bytes(quantize):
        sizes = (
            "workload.height=32",
            "model.transformer.num_layers=1",
            "model.transformer.num_single_layers=1",
        )
        config = config_of(
            "model=flux_mini", *sizes, "dtype=bfloat16", f"quantize={quantize}", "baseline=false"
        )
        blocks = Diffusion(config, rank_of(config)).model.modules
        return sum(weight.nbytes for block in blocks for weight in block.parameters())

    assert 0.5 < block_bytes("fp8") / block_bytes("none") < 0.53  # the rest is scales and biases


@pytest.mark.parametrize("case", cases.FP8, ids=cases.label)
def test_a_layout_is_within_rounding_of_one_rank_and_equal_to_it_but_for_rounding(case, row_of):
    row = row_of(case)
    assert (row["status"], row["checked"]) == ("ok", True), row["reason"]
    assert row["unrounded_step_rel_error"] < 2e-5 and row["first_step_rel_error"] < 5e-2
    assert not row["exact"]
    assert "parallel" in row["lossy_methods"] or row["unrounded_output_rel_error"] < 2e-5
    assert "quantize" in row["lossy_methods"] and row["reference_error"] > 1e-3


def test_a_broken_exchange_that_rounding_would_hide_is_wrong(row_of):
    row = row_of(cases.FP8_BROKEN)
    assert row["status"] == "wrong" and row["reason"].startswith("unrounded_output differs")


def test_an_emulated_row_has_no_speedup_and_is_never_picked(row_of, sweep):
    row = row_of(cases.FP8[0])
    assert (
        row["fp8_emulated"] and row[["speedup", "reference_speedup", "gpu_seconds_per_sample"]].isna().all()
    )
    assert not shardsweep.pick(sweep.path)["point"].isin(sweep.rows(quantize="fp8")["point"]).any()


def test_the_reference_is_not_quantized_and_the_baseline_is():
    points = plan("quantize=fp8", "degree=2").points
    assert [(p.n_gpus, p.config["quantize"], p.lossy) for p in points] == [
        (1, "none", []),
        (1, "fp8", ["quantize"]),
        (2, "fp8", ["quantize"]),
    ]


def test_what_cannot_be_quantized_says_so(capsys):
    assert "no diffusion transformer" in plan("quantize=fp8", "workload=generate").points[-1].skipped
    assert main(["verify", "quantize=fp8"]) == 2 and "leave out quantize" in capsys.readouterr().err
    with pytest.raises(BadInput, match="quantize=int4 is not one of: none, fp8"):
        plan("quantize=int4")
