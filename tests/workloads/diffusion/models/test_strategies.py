"""Every model under every strategy's exact mode, against one rank."""

import copy

import pytest

from tests.support import rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.reference import generate


def assert_equals_one_rank(row):
    assert (row["status"], row["exact"], row["checked"]) == ("ok", True, True), row["reason"]
    assert row["n_gpus"] > 1
    assert row["rel_error"] < 2e-5


@pytest.mark.parametrize("case", cases.EXACT + cases.UNEVEN, ids=cases.label)
def test_an_exact_layout_equals_one_rank(case, row_of):
    assert_equals_one_rank(row_of(case))


@pytest.mark.parametrize("case", cases.AHEAD, ids=cases.label)
def test_modulation_worked_out_ahead_gives_what_each_steps_own_does(case, row_of, sweep):
    assert_equals_one_rank(row := row_of(case))
    assert row["compiled"] and not sweep.row(point=row["reference"])["compiled"]
    assert row["reference_error"] < 2e-5


@pytest.mark.parametrize("case", cases.SHARDED, ids=cases.label)
def test_sharded_weights_give_what_one_rank_does(case, row_of, sweep):
    row = row_of(case)
    assert_equals_one_rank(row)
    assert row["weight_bytes"] < 0.8 * sweep.row(point=row["baseline"])["weight_bytes"]


@pytest.mark.parametrize("split", cases.SD35_EXACT, ids=cases.label)
def test_image_only_attention_beside_joint_attention(split, saved, row_of):
    assert_equals_one_rank(row_of(cases.saved(saved.root, "sd35") | split))


@pytest.mark.parametrize(("name", "split"), cases.LORA, ids=[f"{n}-{cases.label(s)}" for n, s in cases.LORA])
def test_a_lora_under_an_exact_layout_equals_one_rank(name, split, saved, sweep, row_of):
    row = row_of(cases.with_lora(saved.root, name) | split)
    assert_equals_one_rank(row)
    assert row["weights"] == f"{saved.root / name} + lora {saved.root / name}.safetensors × 0.7"

    pipeline = copy.deepcopy(saved.pipelines[name])
    more = {"negative_prompt": [cases.NEGATIVE] * 2}
    plain = generate(name, pipeline, **more)[0]
    pipeline.load_lora_weights(saved.root / f"{name}.safetensors", adapter_name="a")
    pipeline.set_adapters("a", 0.7)
    output = sweep.tensors(row)["output"]
    assert rel_error(output, generate(name, pipeline, **more)[0]) < 1e-4
    assert rel_error(output, plain) > 1e-2


@pytest.mark.parametrize("case", cases.BROKEN, ids=cases.label)
def test_a_twin_that_exchanges_nothing_is_wrong(case, row_of):
    row = row_of(case)
    assert row["status"] == "wrong", row["reason"]
    assert row["rel_error"] > 1e-3
