"""`parallelize` on four CPU ranks, held to the untouched pipeline or transformer in float32."""

import re
from pathlib import Path

import diffusers
import pytest

from tests.workloads.deploy import adapter_cases, guidance_cases, plan_cases
from tests.workloads.deploy.parity import TOLERANCE, assert_equal_to_untouched, assert_refused, errors
from tests.workloads.deploy.ranks import CASES
from tests.workloads.deploy.refusal_cases import REFUSALS


@pytest.mark.parametrize(
    "case", [*adapter_cases.PARITY, *guidance_cases.PARITY, *plan_cases.OTHERS, "after a refusal"]
)
def test_every_rank_gives_what_the_untouched_pipeline_does(got, case):
    assert_equal_to_untouched(got(case))


@pytest.mark.parametrize(("model", "degrees"), plan_cases.RUNS)
def test_a_plan_gives_what_the_untouched_transformer_does_or_is_refused(got, model, degrees):
    ranks = got(f"plan {model} {degrees}")
    if word := plan_cases.refusal(model, degrees):
        assert_refused(ranks, model.split()[0], word)
    else:
        assert_equal_to_untouched(ranks)


def test_spread_decoding_gives_the_untouched_pipelines_tiles(got):
    assert_equal_to_untouched(got("spread decoding"))


def test_no_class_with_a_plan_is_left_out():
    files = (Path(diffusers.__file__).parent / "models").rglob("*.py")
    classes = [body for file in files for body in file.read_text().split("\nclass ")[1:]]
    planned = {body.partition("(")[0] for body in classes if re.search(r"^    _[ct]p_plan = \{", body, re.M)}
    assert planned == {model.split()[0] for model in plan_cases.MODELS}


@pytest.mark.parametrize("case", [x for x in CASES if "broken" in x])
def test_a_broken_exchange_would_show(got, case):
    assert max(errors(got(case))) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("model", "share"), {"pixart": 0.27, "flux": 0.27, "wan": 0.27, "planned qwen": 0.51}.items()
)
def test_tensor_parallel_frees_the_weights_of_the_other_three_ranks(got, model, share):
    """Qwen-Image's plan leaves its modulation whole, which is a third of a block."""
    assert max(got(f"weights of {model}")) < share


@pytest.mark.parametrize("case", guidance_cases.SIDE_BY_SIDE)
def test_each_half_makes_one_of_a_steps_two_passes_and_both_at_once(got, case):
    assert got(case) == [2] * 4


def test_the_guidance_split_halves_a_ranks_arithmetic(got):
    """Tensor parallelism halves it again, but for the layers outside the blocks."""
    assert all(0.25 <= share < 0.3 for share in got("guidance: arithmetic")), got("guidance: arithmetic")


def test_a_guidance_split_that_saves_nothing_says_so(got):
    assert all("cfg=2 saved no time" in "".join(warned) for warned in got("guidance: none"))


@pytest.mark.parametrize("case", REFUSALS)
def test_it_is_refused_by_name_on_every_rank(got, case):
    assert_refused(got(case), *REFUSALS[case][1])


def test_a_rank_that_fails_between_steps_leaves_nobody_waiting(got):
    *others, failed = got("a failure on one rank")
    assert failed.rstrip().endswith("OSError: no space for the preview")
    assert_refused(others, "rank 3 failed: OSError: no space for the preview")
