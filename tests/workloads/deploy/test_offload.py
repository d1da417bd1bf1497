"""`parallelize(offload=...)` on four CPU ranks."""

import pytest

from tests.workloads.deploy import offload_cases
from tests.workloads.deploy.parity import TOLERANCE, assert_equal_to_untouched, errors


@pytest.mark.parametrize("case", offload_cases.PARITY)
def test_every_rank_gives_what_the_untouched_pipeline_does(got, case):
    assert_equal_to_untouched(got(case))


def test_a_block_that_the_host_has_lost_would_show(got):
    assert max(errors(got("offload with a block lost"))) > 100 * TOLERANCE


@pytest.mark.parametrize(("degrees", "copies"), [("ulysses4", 1), ("ulysses2+tensor2", 2)])
def test_ranks_with_the_same_weights_share_one_copy_which_goes_with_the_pipeline(got, degrees, copies):
    ranks = got(f"offload's files under {degrees}")
    assert [(len(during), after) for during, after in ranks] == [(1, [])] * 4
    assert len({during[0] for during, _ in ranks}) == copies


def test_a_rank_whose_weights_differ_keeps_its_own(got):
    assert got("offload where one rank differs") == [True] * 4


def test_too_little_host_memory_is_one_message_on_every_rank_and_leaves_the_pipeline_whole(got):
    ranks = got("offload with too little memory")
    assert all("of host memory, but only 0 B is free" in result["message"] for result in ranks)
    assert_equal_to_untouched(ranks)
