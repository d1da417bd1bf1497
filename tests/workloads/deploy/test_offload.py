"""`parallelize(offload=...)` on four CPU ranks, and in this process."""

import gc
import subprocess
import sys
import weakref

import pytest

from shardsweep import ShardsweepError, parallelize
from tests.support import ROOT
from tests.workloads.deploy import offload_cases
from tests.workloads.deploy.built import fresh, generate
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


@pytest.mark.parametrize("model", ["flux", "planned qwen"])
def test_the_weights_that_were_offloaded_are_freed(model):
    pipe = fresh(model)
    matrices = [weakref.ref(x) for x in pipe.transformer.transformer_blocks.parameters() if x.ndim > 1]
    parallelize(pipe, offload=1)
    gc.collect()
    assert matrices and all(matrix() is None for matrix in matrices)


GROWTH = """
import diffusers, torch
from workloads.deploy.parallelize import parallelize
from workloads.runtime.processes import private_bytes

torch.empty(2**22)  # once it has freed a large tensor, glibc takes smaller ones from its heap
net = diffusers.WanTransformer3DModel(num_layers=16, text_dim=8, ffn_dim=512, num_attention_heads=3)
size, before = sum(weight.nbytes for weight in net.blocks.parameters()), private_bytes()
parallelize(net, offload=1)
print((private_bytes() - before) / size)
"""


@pytest.mark.long
def test_weights_that_were_in_host_memory_already_are_not_there_twice():
    done = subprocess.run([sys.executable, "-c", GROWTH], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and float(done.stdout) < 0.4, done


@pytest.mark.parametrize("model", ["wan", "planned qwen"])
def test_a_state_dict_that_would_lack_the_offloaded_weights_is_refused(model):
    pipe = fresh(model)
    state = pipe.transformer.state_dict()
    before = generate(parallelize(pipe, offload=0.5))
    with pytest.raises(ShardsweepError, match="state_dict would leave out"):
        pipe.transformer.state_dict()
    with pytest.raises(ShardsweepError, match="load_state_dict would leave out"):
        pipe.transformer.load_state_dict(state, strict=False)
    assert generate(pipe).equal(before)
