"""Step caches, against diffusers' pipeline with its blocks' result swapped, and under exact layouts."""

import copy
import math

import diffusers
import pytest

from launcher.cli import main
from tests.support import plan, rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import prepared, rank_of
from tests.workloads.diffusion.models.reference import generate
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput

STEPS = 9
RUN = [0, 1, 4, 7]  # a warm-up of 2, and then every third step


def through_the_points(points, at):
    """Lagrange's form of the polynomial. The cache has Newton's."""
    return sum(y * math.prod((at - o) / (x - o) for o in points if o != x) for x, y in points.items())


def extrapolating(pipeline, order, passes):
    """At the steps that are to be skipped, the last block's output gives way to a guess."""
    pipeline = copy.deepcopy(pipeline)
    net, entered, residuals = pipeline.transformer, [], [{} for _ in range(passes)]
    blocks = net.blocks if hasattr(net, "blocks") else net.transformer_blocks

    def leave(_block, _inputs, out):
        step, branch = divmod(len(entered) - 1, passes)
        if step in RUN:
            residuals[branch][step] = out - entered[-1]
            return out
        return entered[-1] + through_the_points(dict(list(residuals[branch].items())[-order - 1 :]), step)

    blocks[0].register_forward_pre_hook(lambda _block, inputs: entered.append(inputs[0]))
    blocks[-1].register_forward_hook(leave)
    return pipeline


def ran(saved, name, *keys):
    config = prepared(saved, name, f"workload.steps={STEPS}", "baseline=false", *keys)
    workload = Diffusion(config, rank_of(config))
    workload.run()
    return workload


@pytest.mark.parametrize(
    ("name", "passes", "method", "order"),
    [("sigma", 1, "interval", 0), ("dit", 1, "taylor", 1), ("wan", 2, "taylor", 2)],
)
def test_a_skipped_step_adds_the_residual_that_each_branchs_last_steps_predict(
    saved, name, passes, method, order
):
    keys = f"cache={method}", "cache.interval=3", "cache.warmup_steps=2", f"cache.order={order}"
    workload, pipeline = ran(saved, name, *keys), saved.pipelines[name]
    expected = generate(name, extrapolating(pipeline, order, passes), num_inference_steps=STEPS)[0]
    assert rel_error(workload.result["output"], expected) < 2e-5
    assert rel_error(expected, generate(name, pipeline, num_inference_steps=STEPS)[0]) > 1e-3
    assert workload.denoiser.blocks_run == pytest.approx(len(RUN) / STEPS)


def test_first_block_skips_what_diffusers_own_does_and_starts_each_generation_afresh(saved):
    workload = ran(saved, "flux", "cache=first_block", f"cache.threshold={cases.THRESHOLD}")
    pipeline = copy.deepcopy(saved.pipelines["flux"])
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=cases.THRESHOLD))
    first = workload.result["output"]
    assert rel_error(first, generate("flux", pipeline, num_inference_steps=STEPS)[0]) < 1e-4
    assert 0.4 < workload.denoiser.blocks_run < 0.9
    workload.run()
    assert workload.result["output"].equal(first)


@pytest.mark.parametrize("keys", ["cache=taylor cache.interval=1", "cache=first_block cache.threshold=0"])
def test_with_nothing_skipped_it_is_no_cache_to_the_bit(saved, keys):
    cached = ran(saved, "sd35", *keys.split())
    assert cached.config.cache.on and cached.result["output"].equal(ran(saved, "sd35").result["output"])
    assert cached.warnings() == [f"cache={cached.config.cache.name} skipped no block"]


@pytest.mark.parametrize("case", cases.CACHED, ids=cases.label)
def test_a_layout_skips_the_steps_that_one_rank_does(case, row_of, sweep):
    row = row_of(case)
    assert (row["status"], row["checked"]) == ("ok", True), row["reason"]
    assert row["n_gpus"] > 1 and row["rel_error"] < 2e-5
    assert 0.3 < row["blocks_run"] == pytest.approx(sweep.row(point=row["baseline"])["blocks_run"])
    assert row["blocks_run"] < 0.95 and row["lossy_methods"] == "cache"
    assert row["reference_error"] > 1e-3 and sweep.row(point=row["reference"])["blocks_run"] == 1


def test_a_cached_row_is_lossy_even_with_no_reference_beside_it():
    [point] = plan("cache=taylor", "baseline=false").points
    assert (point.lossy, point.reference) == (["cache"], None)


def test_verify_takes_no_cache(capsys):
    assert main(["verify", "cache=interval"]) == 2 and "leave out cache" in capsys.readouterr().err


def test_a_method_drops_the_keys_that_it_does_not_take():
    points = plan("cache=none,interval,first_block", "cache.interval=2,4").points
    assert [(p.labels["cache.name"], p.labels["cache.interval"], p.lossy) for p in points] == [
        ("none", None, []),
        ("interval", 2, ["cache"]),
        ("interval", 4, ["cache"]),
        ("first_block", None, ["cache"]),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("cache=interval parallel=patch degree=2", "last step's keys"),
        ("cache=taylor parallel=pipefusion degree=2", "last step's keys"),
        ("cache=first_block parallel=pipefusion degree=2 parallel.num_patches=1", "first stage"),
        ("cache=interval workload=generate", "no denoising steps"),
    ],
)
def test_what_a_cache_cannot_serve_is_skipped_with_the_reason(keys, words):
    assert words in plan(*keys.split()).points[-1].skipped


@pytest.mark.parametrize(
    "key", ["cache.interval=0", "cache.threshold=-1", "cache.order=9", "cache.warmup_steps=0"]
)
def test_a_key_out_of_range_is_named(key):
    with pytest.raises(BadInput, match=f"{key.partition('=')[0]}=.* is out of range"):
        plan("cache=taylor", key)
