"""`parallelize(recipe=)` on one rank, with the fingerprint that the diffusion workload records."""

import copy
import warnings

import diffusers
import pytest
import torch
from msgspec.structs import replace

import shardsweep
from tests.support import rel_error
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import config_of, prepared, rank_of
from tests.workloads.diffusion.models.pipelines import PROMPT
from workloads.deploy.parallelize import transformers_of
from workloads.deploy.recipe import Recipe, Weights, encode
from workloads.diffusion import fingerprint
from workloads.diffusion.workload import Diffusion
from workloads.pipeline.workload import Pipeline
from workloads.runtime.machine import device_name

CACHE = {"name": "interval", "interval": 2, "warmup_steps": 1}
CALL = {"height": 20, "width": 12, "num_inference_steps": 5, "guidance_scale": 2.5, "max_sequence_length": 7}
CALL |= {"num_images_per_prompt": 2}
WINNER = ["workload.steps=5", "workload.batch_size=2"]
WINNER += ["workload.guidance=2.5"]


def run(saved, name, *overrides, **changes):
    config = prepared(saved, name, "workload.decode=false", *overrides) | changes
    workload = Diffusion(config, rank_of(config))
    workload.run()
    return workload


def recipe_of(workload, loras=()):
    model = workload.config.model
    found = workload.columns([1.0])["weights_fingerprint"]
    return Recipe(
        format=1,
        sweep="sweeps/flux",
        point="03-single",
        measured=True,
        ranks=1,
        device=device_name(torch.device("cpu")),
        dtype=workload.config.dtype,
        overrides=[],
        weights=Weights("my/flux", loras=list(loras), transformer=model.transformer, fingerprint=found),
        parallelize={"cache": CACHE},
        call=CALL | {"output_type": "np"},
        scheduler=model.scheduler,
    )


@pytest.fixture(scope="module")
def winner(saved):
    return run(saved, "flux", *WINNER, "+model.scheduler.base_shift=0.9", cache=CACHE)


@pytest.fixture
def follow(tmp_path):
    def follow(pipe, recipe, **keywords):
        (tmp_path / "recipe.yaml").write_bytes(encode(recipe))
        return shardsweep.parallelize(pipe, recipe=tmp_path / "recipe.yaml", **keywords)

    return follow


def flux(saved, **options):
    pipe = diffusers.FluxPipeline.from_pretrained(saved.root / "flux", **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, **call):
    return pipe(PROMPT, generator=torch.Generator().manual_seed(0), output_type="latent", **call)[0]


def test_a_bare_call_reproduces_the_winner(saved, winner, follow):
    expected = winner.model.to_tokens(winner.result["output"])
    with pytest.warns(UserWarning, match="another scheduler"):
        pipe = follow(flux(saved), recipe_of(winner))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert rel_error(draw(pipe), expected) < 1e-5
    assert pipe.blocks_run < 1
    assert rel_error(draw(flux(saved), **CALL), expected) > 1e-3


def test_another_device_size_or_dtype_is_remarked_on(saved, winner, follow):
    with pytest.warns(UserWarning) as caught:
        pipe = follow(flux(saved, dtype=torch.bfloat16), replace(recipe_of(winner), device="NVIDIA H100"))
        assert draw(pipe, height=12).shape[1] == 9
    remarks = "\n".join(str(warning.message) for warning in caught)
    for words in (
        "tuned on NVIDIA H100, not on",
        "height=20, not 12",
        "in float32, but this pipeline is in bf",
    ):
        assert words in remarks


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"ranks": 4}, {}, "is for 4 ranks, but the world has 1"),
        ({"parallelize": None}, {}, "shardsweep export sweeps/flux 03-single"),
        ({"parallelize": {"adapter": "gone.Mine"}}, {}, "needs the adapter gone.Mine"),
        ({"parallelize": {"later_key": 1}}, {}, "has no later_key"),
        ({}, {"compile": True}, "leave out compile="),
        (
            {"weights": Weights("a/b", transformer={"num_layers": 19})},
            {},
            "weights a/b .*num_layers=2, not 19",
        ),
        ({"weights": Weights("a/b", transformer={"_class_name": "Other"})}, {}, "weights a/b .*not a Other"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(saved, winner, follow, changes, keywords, message):
    pipe = copy.copy(saved.pipelines["flux"])
    with pytest.raises(shardsweep.ShardsweepError, match=message):
        follow(pipe, replace(recipe_of(winner), **changes), **keywords)
    assert "forward" not in vars(pipe.transformer)


def test_a_slight_fine_tune_of_one_layer_is_refused(saved, winner, follow):
    pipe = flux(saved)
    pipe.transformer.transformer_blocks[1].attn.to_k.weight.data *= 1.01
    with pytest.raises(shardsweep.ShardsweepError, match=r"for the weights my/flux .*other values"):
        follow(pipe, recipe_of(winner))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_winners_lora_is_needed_attached_or_fused(saved, follow, dtype):
    file = saved.root / "flux.safetensors"
    recipe = recipe_of(run(saved, "flux", f"model.lora={file}", f"dtype={dtype}"), [str(file)])
    plain, attached, fused = (flux(saved, dtype=getattr(torch, dtype)) for _ in range(3))
    with pytest.raises(shardsweep.ShardsweepError, match="another LoRA"):
        follow(plain, recipe)
    attached.load_lora_weights(file)
    follow(attached, recipe)
    fused.load_lora_weights(file)
    fused.fuse_lora()
    fused.unload_lora_weights()
    follow(fused, recipe)


@pytest.mark.parametrize("name", cases.SAVED)
def test_a_sweep_and_diffusers_give_one_fingerprint(saved, name):
    config = prepared(saved, name, "workload.decode=false", "workload.steps=1")
    ours = Diffusion(config, rank_of(config))._for_deploying()["weights_fingerprint"]
    nets = transformers_of(saved.pipelines[name])
    theirs = fingerprint.of({part: fingerprint.samples_of(net) for part, net in nets.items()}, torch.float32)
    assert ours == theirs


def test_a_pipelines_row_has_the_fingerprint_and_the_whole_time(saved, winner, tmp_path):
    call = [f"+workload.call.{name}={value}" for name, value in CALL.items()]
    config = config_of("workload=pipeline", f"model.checkpoint={saved.root / 'flux'}", *call)
    workload = Pipeline(config, rank_of(config, directory=tmp_path / "points/00"))
    workload.run()
    columns = workload.columns([3.0])
    assert columns["weights_fingerprint"] == recipe_of(winner).weights.fingerprint
    assert columns["end_to_end_s"] == 3.0


def test_the_whole_time_needs_the_text_encoders_and_the_vae(saved, winner, tmp_path):
    def columns(config):
        workload = Diffusion(config, rank_of(config, directory=tmp_path / "points/00"))
        workload.run()
        workload.outputs()
        return workload.columns([3.0])

    known = columns(prepared(saved, "flux", "workload.decode=true"))
    assert known["text_encoder_s"] > 0 and known["decode_s"] > 0
    assert known["end_to_end_s"] == pytest.approx(3 + known["text_encoder_s"] + known["decode_s"])
    assert "end_to_end_s" not in winner.columns([3.0])
    small = "workload.steps=1", "workload.height=32", "workload.decode=true"
    assert "end_to_end_s" not in columns(config_of("model=flux_mini", *small))
