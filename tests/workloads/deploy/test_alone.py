"""`parallelize` in this process, with no torchrun, and the example under a real one."""

import gc
import os
import re
import subprocess
import sys
import weakref
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist

from shardsweep import ShardsweepError, parallelize
from tests.support import ROOT, rel_error
from tests.workloads.deploy.adapter_cases import once, tuned
from tests.workloads.deploy.built import fresh, generate, seeded
from tests.workloads.deploy.parity import TOLERANCE
from tests.workloads.diffusion.models.pipelines import scrambled
from workloads.diffusion.joint import Joint
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.flux2 import Flux2
from workloads.diffusion.models.pixart import PixArt
from workloads.diffusion.models.z_image import ZImage
from workloads.runtime.tuning import Graphed


@pytest.mark.long
def test_the_example_runs_on_two_ranks():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "examples/deploy/generate.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    errors = [float(error) for error in re.findall(r"on 2 ranks: (\S+) from", done.stdout)]
    assert len(errors) == 2 and max(errors) < TOLERANCE


def test_several_ranks_need_torchrun():
    with pytest.raises(ShardsweepError, match="torchrun --nproc-per-node 2"):
        parallelize(fresh("dit"), ring=2)


class _WithInit(Flux):
    def __init__(self, *args):
        super().__init__(*args)


class _OtherPositions(Flux):
    def positions(self, image_ids, text):
        return super().positions(image_ids + 1, text)


class _ReadsConfig(Flux):
    def embed(self, tokens, positions):
        return super().embed(tokens, positions) * self.config.workload.guidance


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ("my.Adapter", "must be a subclass of shardsweep.Adapter"),
        (Joint, "lacks the methods attach, block"),
        (PixArt, "FluxAttnProcessor, which would be dropped"),
        (Flux2, "FluxAttnProcessor, which would be dropped"),
        (ZImage, "does not fit this FluxTransformer2DModel"),
        (_WithInit, "__init__ needs a sweep's config"),
        (_OtherPositions, "override read_positions too"),
        (_ReadsConfig, "reads self.config, which only a sweep has"),
    ],
)
def test_an_adapter_that_cannot_be_deployed_is_refused(adapter, cause):
    with pytest.raises(ShardsweepError, match=cause):
        generate(parallelize(fresh("flux"), adapter=adapter))


def test_compiling_changes_one_pipeline_and_nothing_in_the_process():
    def process():
        classes = diffusers.PixArtAlphaPipeline, diffusers.PixArtTransformer2DModel
        settings = {name: x for name, x in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}  # torch's
        limit = torch._dynamo.config.recompile_limit
        return (
            [dict(vars(x)) for x in classes],
            settings,
            limit,
            dist.is_initialized(),
            gc.get_freeze_count() > 0,
        )

    pipe, other = fresh("pixart"), fresh("pixart")
    expected, before = generate(other), process()
    (ours,) = tuned(once, traced=True)(pipe, parallelize)
    assert rel_error(ours, expected) < TOLERANCE
    assert process() == before and torch.equal(generate(other), expected)
    assert isinstance(pipe, diffusers.PixArtAlphaPipeline) and type(pipe).__name__ == "PixArtAlphaPipeline"


def test_the_prompt_is_projected_once_a_generation_and_loses_its_padding():
    pipe = parallelize(fresh("pixart"))
    with mock.patch.object(PixArt, "condition", autospec=True, side_effect=PixArt.condition) as condition:
        for prompt in ("a fox", "red " * 20, "red " * 50):
            generate(pipe, prompt=prompt, num_inference_steps=3)
    assert [call.args[1]["words"].shape[1] for call in condition.call_args_list] == [16, 32, 40]


def test_a_pipeline_may_be_cast_afterwards():
    pipe, untouched = parallelize(fresh("dit")), fresh("dit")
    given = {"timestep": torch.tensor([5]), "class_labels": torch.tensor([1])}
    for dtype in (torch.float32, torch.float64):
        ours, expected = (
            x.transformer.to(dtype)(seeded(1, 4, 6, 6).to(dtype), **given)[0] for x in (pipe, untouched)
        )
        assert ours.dtype == dtype and rel_error(ours, expected.detach()) < TOLERANCE


def test_weights_that_are_loaded_afterwards_reach_a_prompt_that_was_seen_before():
    pipe, untouched = parallelize(fresh("flux")), fresh("flux")
    text = {"prompt_embeds": seeded(1, 5, 32), "pooled_prompt_embeds": seeded(1, 8), "prompt": None}
    generate(pipe, **text)
    for one in (pipe, untouched):
        one.transformer.load_state_dict({"context_embedder.weight": seeded(32, 32)}, strict=False)
    assert rel_error(generate(pipe, **text), generate(untouched, **text)) < TOLERANCE


@pytest.mark.parametrize("model", ["flux", "planned qwen"])
def test_a_pipeline_that_is_dropped_is_freed(model):
    tuned(once)(pipe := fresh(model), parallelize)
    net = weakref.ref(pipe.transformer)
    del pipe
    gc.collect()
    assert net() is None


def _pixart(device):
    net = diffusers.PixArtTransformer2DModel(num_layers=2, caption_channels=64)
    pipe = diffusers.PixArtAlphaPipeline(
        None, None, None, scrambled(net), diffusers.DPMSolverMultistepScheduler()
    )
    mask = (torch.arange(120) < 9)[None].long().to(device)
    masks = {"prompt_attention_mask": mask, "negative_prompt_attention_mask": mask, "negative_prompt": None}
    fixed = masks | {"use_resolution_binning": False, "guidance_scale": 2.0}
    return pipe, lambda words: fixed | {"prompt_embeds": words, "negative_prompt_embeds": -words}


def _flux(device):
    sizes = {"num_attention_heads": 4, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    net = scrambled(diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes))
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, net)
    return pipe, lambda words: {"prompt_embeds": words, "pooled_prompt_embeds": words[:, 0]}


@pytest.mark.gpu
@pytest.mark.parametrize("build", [_pixart, _flux])
@pytest.mark.parametrize(("quantize", "allowed"), [(None, 5e-2), ("fp8", 0.15)])
def test_on_a_gpu_one_graph_serves_each_prompt_and_seed(build, quantize, allowed, device="cuda"):
    torch.manual_seed(0)
    pipe, text = build(device)
    pipe.to(device, torch.bfloat16)

    def three_calls():
        words = seeded(3, 1, 120, 64).to(device, torch.bfloat16)
        call = {"height": 256, "width": 256, "num_inference_steps": 3, "output_type": "latent"}
        seeds = [torch.Generator().manual_seed(seed) for seed in (0, 0, 1)]
        return [
            pipe(**text(x), generator=g, **call).images.float() for x, g in zip(words, seeds, strict=True)
        ]

    expected = three_calls()
    parallelize(pipe, quantize=quantize, compile=True)
    with mock.patch("workloads.runtime.replay.Graphed", side_effect=Graphed) as graphs:
        errors = [rel_error(*pair) for pair in zip(three_calls(), expected, strict=True)]
    stale = rel_error(*expected[:2])  # what a graph that kept the first prompt would give
    print(f"{errors=} {stale=}")
    assert max(errors) < min(allowed, stale / 2) and graphs.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [None, {"name": "interval", "interval": 1}])
def test_on_a_gpu_the_dense_steps_graph_does_not_serve_the_sparse_steps(cache):
    def latent(**options):
        torch.manual_seed(0)
        pipe, text = _flux("cuda")
        parallelize(pipe.to("cuda", torch.bfloat16), cache=cache, **options)
        call = {"height": 1024, "width": 1024, "num_inference_steps": 3, "output_type": "latent"}
        call |= text(seeded(1, 120, 64).to("cuda", torch.bfloat16))
        return [pipe(**call, generator=torch.Generator().manual_seed(0)).images.float() for _ in range(2)][1]

    sparsity = {"name": "blocks", "keep": 0.05, "warmup_steps": 1}
    graphed, plain, dense = latent(sparsity=sparsity, compile=True), latent(sparsity=sparsity), latent()
    print(rel_error(graphed, plain), rel_error(dense, plain))
    assert rel_error(graphed, plain) < rel_error(dense, plain) / 2
