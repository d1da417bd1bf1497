"""Sparse and FP8 attention on a CPU: against diffusers with a mask, under each layout, and deployed."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import shardsweep
from parallel.kernel import Kernel
from tests.support import long_except, plan, rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import prepared, rank_of
from tests.workloads.diffusion.models.reference import generate
from workloads.diffusion.workload import Diffusion
from workloads.forecast.skips import Steps
from workloads.forecast.tracing import _shorten
from workloads.kernels import e4m3, lossy_attention
from workloads.kernels.blockwise import Selection
from workloads.quantizing.fp8_attention import Fp8
from workloads.registry import config_of
from workloads.sparsity.blocks import Blocks
from workloads.sparsity.order import compact_order
from workloads.spec import BadInput

pytestmark = pytest.mark.filterwarnings("ignore:.*is emulated on this device")

KEYS = {"name": "blocks", "keep": 0.4, "warmup_steps": 1, "block_size": 4}
SPARSE = "sparsity=blocks", *(f"sparsity.{key}={KEYS[key]}" for key in KEYS if key != "name")
# The grid's sides, and the tokens of text that diffusers puts before and after the image's.
SEQUENCES = {"wan": ((2, 5, 3), 0, 0), "flux": ((5, 3), 7, 0), "hunyuan": ((2, 5, 3), 0, 40)}


class Masking(TorchFunctionMode):
    """Gives diffusers' self-attention the mask that the manual describes, worked out block by block."""

    def __init__(self, sides, before, after):
        super().__init__()
        self.image = (before + compact_order(sides, KEYS["block_size"])).tolist()
        self.length, self.step = before + len(self.image) + after, 0
        self.text = sorted(set(range(self.length)) - set(self.image))

    def next_step(self, pipeline, step, timestep, tensors):
        self.step = step + 1
        return tensors

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is F.scaled_dot_product_attention and "query" in kwargs and self.step:
            q, k = kwargs["query"], kwargs["key"]
            if q.shape[2] == k.shape[2] == self.length:
                kwargs["attn_mask"] = self.mask(q, k, kwargs.get("attn_mask"))
        return function(*args, **kwargs)

    def mask(self, q, k, given):
        size = KEYS["block_size"]
        mask = torch.ones(*q.shape[:3], self.length, dtype=torch.bool)
        mask = mask if given is None else mask & given
        blocks = [self.image[start : start + size] for start in range(0, len(self.image), size)]
        if self.text and len(blocks[-1]) < size:  # text fills it up, so it is kept
            blocks.pop()
        for sample, head, queries in itertools.product(range(len(q)), range(q.shape[1]), blocks):
            query = q[sample, head, queries].mean(0)
            ranked = sorted(blocks, key=lambda keys: -query @ k[sample, head, keys].mean(0))
            for keys in ranked[round(KEYS["keep"] * len(blocks)) :]:
                mask[sample, head, torch.tensor(queries)[:, None], keys] = False
        return mask


def workload_of(saved, name, *overrides):
    config = prepared(saved, name, *overrides, "baseline=false")
    workload = Diffusion(config, rank_of(config))
    workload.run()
    return workload


@pytest.mark.parametrize("name", long_except(SEQUENCES, "wan", "flux"))
def test_sparsity_gives_what_diffusers_does_with_that_mask_in_a_sweep_and_deployed(saved, name):
    dense = generate(name, saved.pipelines[name])[0]
    with Masking(*SEQUENCES[name]) as masking:
        expected = generate(name, saved.pipelines[name], callback_on_step_end=masking.next_step)[0]
    assert rel_error(dense, expected) > 1e-3
    workload = workload_of(saved, name, *SPARSE)
    assert rel_error(workload.result["output"], expected) < 1e-4

    deployed = shardsweep.parallelize(copy.deepcopy(saved.pipelines[name]), sparsity=KEYS)
    for _ in range(2):  # each call has its dense first step
        assert rel_error(generate(name, deployed)[0], expected) < 1e-4
    assert deployed.attention_kept == pytest.approx(workload.denoiser.attention_kept)
    if name == "wan":  # one dense step, and two that keep 3 of 8 blocks
        assert deployed.attention_kept == pytest.approx((1 + 2 * 3 / 8) / 3)


@pytest.mark.parametrize("name", ["qwen", "z_image", "sd35", "sigma"])
def test_keeping_every_block_is_dense_attention(saved, name):
    workload = workload_of(saved, name, "sparsity=blocks", "sparsity.keep=1", "sparsity.warmup_steps=0")
    assert rel_error(workload.result["output"], generate(name, saved.pipelines[name])[0]) < 1e-4
    assert not workload.warnings()


@pytest.mark.parametrize("name", long_except(["qwen", "flux2", "wan22"], "qwen"))
def test_a_deployed_pipeline_cuts_the_blocks_that_its_sweep_did(saved, name):
    deployed = shardsweep.parallelize(copy.deepcopy(saved.pipelines[name]), sparsity=KEYS)
    last = {}
    generate(name, deployed, callback_on_step_end=lambda *step: last.update(step[-1]) or {})
    workload = workload_of(saved, name, *SPARSE)
    expected = workload.result["output"]
    expected = workload.model.to_tokens(expected) if workload.model.takes_tokens else expected
    assert rel_error(last["latents"], expected) < 1e-4 and deployed.attention_kept < 1


def test_a_point_or_a_call_whose_steps_are_all_dense_says_so(saved):
    deployed = shardsweep.parallelize(copy.deepcopy(saved.pipelines["wan"]), sparsity="blocks")
    with pytest.warns(UserWarning, match="skipped no block"):
        generate("wan", deployed)
    (warning,) = workload_of(saved, "wan", "sparsity=blocks").warnings()
    assert "sparsity.warmup_steps=10" in warning


@pytest.mark.parametrize("sides", [(21, 30, 52), (1, 64, 64), (7, 45, 80)])
def test_a_block_is_compact_in_space_and_time(sides):
    order = compact_order(sides, 128)
    assert order.sort().values.equal(torch.arange(math.prod(sides)))
    blocks = torch.stack(torch.unravel_index(order, sides), 1).split(128)
    widest = [int((block.amax(0) - block.amin(0)).max()) + 1 for block in blocks]
    assert max(widest) <= 20  # in the pipeline's order, a block is as wide as the frame


@pytest.mark.parametrize("case", cases.SPARSE, ids=cases.label)
def test_a_split_run_chooses_the_blocks_that_one_rank_does(case, row_of):
    row = row_of(case)
    assert (row["status"], row["checked"]) == ("ok", True), row["reason"]
    assert "emulated" in row["warnings"] and math.isnan(row["speedup"])
    assert row["rel_error"] < 2e-5 and row["unrounded_output_rel_error"] < 2e-5
    assert (
        "sparsity" in row["lossy_methods"] and row["reference_error"] > 1e-4 and row["attention_kept"] < 0.9
    )


def test_a_broken_exchange_under_sparsity_is_wrong(row_of):
    assert row_of(cases.SPARSE_BROKEN)["status"] == "wrong"


@pytest.mark.parametrize("case", cases.FP8_ATTENTION, ids=cases.label)
def test_fp8_attention_under_a_layout_is_within_rounding_of_one_rank(case, row_of):
    row = row_of(case)
    assert (row["status"], row["checked"], row["fp8_emulated"]) == ("ok", True, True), row["reason"]
    assert row["unrounded_step_rel_error"] < 2e-5 and row["first_step_rel_error"] < 5e-2


def test_fp8_attention_sends_fewer_bytes(row_of):
    assert row_of(cases.FP8_ATTENTION[-1])["sent_bytes"] < 0.75 * row_of(cases.UNPACKED)["sent_bytes"]


def test_fp8_attention_survives_a_large_mean_key_and_blocks_of_any_size():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 300, 2, 64)
    k = k + 30 * torch.randn(2, 1, 2, 64)
    q[:, :128] *= 1e-6
    v[0] *= 1e6
    exact, fp8 = Kernel("flash"), Fp8("fp8", exact=Kernel("flash"), dtype=torch.float32)
    expected = exact(q, k, v)
    for sample in range(2):
        assert 2e-2 < rel_error(fp8(q, k, v)[sample], expected[sample]) < 7e-2
    packed = e4m3.pack(q), e4m3.pack(k, k.mean(1)), e4m3.pack(v)
    assert rel_error(fp8(*packed), fp8(q, k, v)) < 1e-3


def test_padded_keys_have_no_part_in_the_mean():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 256, 2, 64)
    k[:, 128:] += 100
    everything = Selection(torch.arange(256), torch.arange(128), 128, Blocks(128, 1, 128, 256, 128).choose)
    out, _ = lossy_attention.attend(q, k, v, q.dtype, True, everything)
    assert rel_error(out, Kernel("flash")(q, k[:, :128], v[:, :128])) < 7e-2


def test_parts_whose_keys_have_different_means_merge():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 200, 2, 64)
    k[:, 100:] += 2 * torch.randn(64)
    exact, fp8 = Kernel("flash"), Fp8("fp8", exact=Kernel("flash"), dtype=torch.float32)
    parts = (fp8.with_lse(q, *kv) for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    assert rel_error(fp8.merge_all(parts, q.dtype)[0], exact(q, k, v)) < 7e-2


@pytest.mark.parametrize("cache", [None, Steps(warming=3, run=13, skipped=14)])
def test_a_forecast_counts_the_dense_and_the_sparse_steps_apart(saved, cache):
    more = ["cache=interval"] if cache else []
    config = prepared(saved, "wan", "sparsity=blocks", "workload.steps=30", *more, "baseline=false")
    denoiser = Diffusion(config, rank_of(config)).denoiser
    stands_for = _shorten(denoiser, cache and [cache])
    dense = stands_for[: denoiser.phases[0].attention.dense_steps]
    assert (sum(dense), sum(stands_for)) == (6 if cache else 10, 30)  # steps 3, 5, 7 and 9 are skipped


def test_what_cannot_be_sparse_says_why(saved):
    points = plan("sparsity=blocks", "parallel=ring,patch,pipefusion,ulysses", "degree=2").points
    layouts = [config_of(point).layout for point in points if "whole sequence" in (point.skipped or "")]
    skipped = {layout.strategy for layout in layouts}
    assert skipped == {"ring", "patch", "pipefusion"}
    assert "no diffusion transformer" in plan("sparsity=blocks", "workload=generate").points[-1].skipped
    with pytest.raises(BadInput, match=r"sparsity.keep=30.0 is out of range"):
        plan("sparsity=blocks", "sparsity.keep=30")
    with pytest.raises(BadInput, match="sparsity=blocks needs a pipeline"):
        shardsweep.parallelize(saved.pipelines["wan"].transformer, sparsity="blocks")
