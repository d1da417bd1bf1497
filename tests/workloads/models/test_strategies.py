"""Every model under every strategy's exact mode, against one rank."""

import pytest

from tests.workloads.models import cases


def assert_equals_one_rank(row):
    assert (row["status"], row["exact"], row["checked"]) == ("ok", True, True), row["reason"]
    assert row["n_gpus"] > 1
    assert row["rel_error"] < 2e-5


@pytest.mark.parametrize("case", cases.EXACT + cases.UNEVEN, ids=cases.label)
def test_an_exact_layout_equals_one_rank(case, row_of):
    assert_equals_one_rank(row_of(case))


@pytest.mark.parametrize("split", cases.SD35_EXACT, ids=cases.label)
def test_image_only_attention_beside_joint_attention(split, saved, row_of):
    assert_equals_one_rank(row_of(cases.saved(saved.root, "sd35") | split))


@pytest.mark.parametrize("case", cases.BROKEN, ids=cases.label)
def test_a_twin_that_exchanges_nothing_is_wrong(case, row_of):
    row = row_of(case)
    assert row["status"] == "wrong", row["reason"]
    assert row["rel_error"] > 1e-3
