"""One rank in this process: compiling, dtypes, operation counts, tiles, and the keys that a model takes."""

import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from results.tables.rows import is_too_large_to_decode
from tests.support import long_except, plan, rel_error
from tests.workloads.diffusion.models import subclasses
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from workloads.diffusion import decode, text
from workloads.diffusion.engine import blocks
from workloads.diffusion.loading import text_encoders, weights
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.wan import Wan
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput

SMALL = ["workload.height=48", "workload.width=32", "workload.steps=2"]
MODELS = {
    "dit_mini": [],
    "flux_mini": ["model.transformer.num_single_layers=1"],
    "sd3_mini": ["model.transformer.dual_attention_layers=[0]", "model.transformer.qk_norm=rms_norm"],
    "wan_mini": [],
    "qwen_image_mini": [],
    "flux2_mini": ["model.transformer.num_single_layers=1"],
    "hunyuan_video_mini": ["model.transformer.num_single_layers=1"],
    "z_image_mini": ["model.transformer.n_refiner_layers=1"],
}


def ran(model, *overrides, directory=None):
    layers = f"model.transformer.{'n_layers' if model == 'z_image_mini' else 'num_layers'}=2"
    config = config_of(f"model={model}", layers, *SMALL, *MODELS[model], *overrides)
    workload = Diffusion(config, rank_of(config, directory=directory))
    workload.run()
    return workload


@pytest.mark.parametrize("model", long_except(MODELS, "flux_mini", "wan_mini"))
def test_blocks_compile_whole_in_bfloat16(model, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager, compiled = (ran(model, "dtype=bfloat16", f"compile={choice}") for choice in ("false", "true"))
    assert compiled.compiled
    assert rel_error(compiled.result["first_step"], eager.result["first_step"]) < 1e-2
    assert eager.plain_outputs() == {}
    assert compiled.plain_outputs()["first_step"].equal(eager.result["first_step"])


@pytest.mark.parametrize("model", MODELS)
def test_flops_are_those_that_torch_counts_in_the_blocks(model):
    workload = ran(model, "workload.height=128", "workload.width=128", "workload.steps=1")
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mapping = {attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    counts = []

    def counted(block, *args, **kwargs):
        with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
            out = block(*args, **kwargs)
        counts.append(counter.get_total_flops())
        return out

    workload.model.blocks = [partial(counted, block) for block in workload.model.blocks]
    workload.run()
    ours = workload.denoiser.branches * workload.model.flops(workload.denoiser.prompt)
    assert ours == pytest.approx(sum(counts), rel=0.02)  # modulation is left out


@pytest.mark.parametrize(("model", "adapter"), [("flux_mini", "LaterTime"), ("pixart_mini", "LouderText")])
def test_a_subclass_gets_no_shortcut_that_would_pass_over_it(model, adapter, monkeypatch):
    """Each is set against the stock adapter, with weights that make the same change."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    keys = f"model={model}", "model.trained=false", "model.transformer.num_layers=2", *SMALL
    config = config_of(*keys, "compile=true", f"model.adapter={subclasses.__name__}.{adapter}")
    stock = Diffusion(plain := config_of(*keys), rank_of(plain))
    getattr(subclasses, adapter).by_weights(stock.model.net)
    stock.run()
    assert rel_error(output_of(config), stock.result["output"]) < 1e-5
    assert rel_error(output_of(plain), stock.result["output"]) > 1e-3


@pytest.mark.parametrize("axis", ["tensor", "pipefusion"])
def test_a_rank_never_holds_the_whole_model_while_it_loads(axis, monkeypatch):
    config = config_of("model=flux_mini", "model.transformer.num_layers=8", "model.balance_stages=weights")
    nets, held, build, draw = [], [], weights.build, weights.random_weight

    def watched(name, shape, device):
        if name.endswith("weight"):
            held.append(shape.numel() + sum(w.numel() for w in nets[0].parameters() if not w.is_meta))
        return draw(name, shape, device)

    monkeypatch.setattr(weights, "build", lambda part: nets.append(build(part)) or nets[0])
    monkeypatch.setattr(weights, "random_weight", watched)
    blocks.load(Flux, config, rank_of(config, **{axis: (0, 2)}))
    whole = sum(weight.numel() for weight in build(config["model"]["transformer"]).parameters())
    assert 0.45 < max(held) / whole < 0.6


def test_rank_0_alone_encodes_and_only_for_a_new_prompt(saved, monkeypatch):
    loads, load = [], text_encoders.load
    monkeypatch.setattr(text_encoders, "load", lambda *args: loads.append(rank.index) or load(*args))
    wan = ["model=wan", f"model.checkpoint={saved.root / 'wan'}"]
    configs = [config_of(*wan, other) for other in ("seed=0", "workload.height=32", "workload.prompt=fox")]
    for index in (0, 1):
        rank = replace(rank_of(configs[0]), index=index)
        for config in configs:
            text.encode_prompt(Wan, config, rank, "weights")
    assert loads == [0, 0]


def test_a_text_encoder_is_never_resident_with_the_transformer(saved, monkeypatch):
    alive, resident = weakref.WeakSet(), []

    def watched(load):
        def loaded(*args):
            resident.append(len(alive))
            thing = load(*args)
            alive.update(thing if isinstance(thing, list) else [thing.text_encoder])
            return thing

        return loaded

    monkeypatch.setattr(text_encoders, "load", watched(text_encoders.load))
    monkeypatch.setattr(blocks, "load", watched(blocks.load))
    configs = [prepared(saved, "qwen", f"workload.prompt={prompt}") for prompt in ("fox", "red")]
    rank = rank_of(configs[0])
    for config in configs:
        output_of(config, rank)
    assert resident == [0, 0, 0, 0]


def test_wan_keeps_in_float32_what_diffusers_does(saved):
    config = config_of("model=wan", f"model.checkpoint={saved.root / 'wan'}")
    ours = blocks.load(Wan, config, rank_of(config))[0]
    theirs = type(ours).from_pretrained(saved.root / "wan/transformer", torch_dtype=torch.bfloat16)

    def in_float32(net):
        return {name for name, weight in net.named_parameters() if weight.dtype == torch.float32}

    assert in_float32(ours) == in_float32(theirs) != set()


@pytest.mark.parametrize("model", ["flux_mini", "wan_mini"])
def test_a_picture_larger_than_a_tile_is_decoded_in_tiles(model, monkeypatch, tmp_path):
    size = ["workload.height=112", "workload.width=80", "workload.frames=1", "warmup_runs=0"]
    workload = ran(model, *size, directory=tmp_path / "points/0")
    vae, sides = weights.load_vae(workload.config["model"], torch.device("cpu"), torch.float32), []
    vae.decoder.register_forward_hook(lambda _, __, pixels: sides.append(max(pixels.shape[-2:])))
    monkeypatch.setattr(weights, "load_vae", lambda *_: vae)

    def picture():
        sides.clear()
        columns = decode.Decoder(workload.model, workload.rank)(workload.result["output"])
        return np.asarray(Image.open(tmp_path / columns["image"]))

    whole = picture()
    assert sides == [112]
    monkeypatch.setattr(decode, "_TILE", 64)
    tiled = picture()
    assert max(sides) == 64
    assert tiled.shape == whole.shape == (112, 80, 3)
    assert np.corrcoef(tiled.ravel(), whole.ravel())[0, 1] > 0.8


def test_a_decode_that_fails_keeps_the_row(tmp_path, capsys):
    mismatched = ["workload.decode=true", "model.vae.latent_channels=8"]
    workload = ran("dit_mini", *mismatched, directory=tmp_path / "points/0")
    workload.outputs()
    columns = workload.columns([0.5])
    assert columns["samples_per_s"] == 2
    assert "8 channels" in columns["decode_error"]
    assert columns["decode_error"] in workload.report()
    assert "Traceback" in capsys.readouterr().err
    assert not is_too_large_to_decode(columns)


@pytest.mark.parametrize("words", ["CUDA out of memory", "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"])
def test_a_vae_that_does_not_fit_is_known_in_any_librarys_words(tmp_path, words):
    workload = ran("dit_mini", "workload.decode=true", directory=tmp_path / "points/0")
    workload.outputs()
    with mock.patch.object(decode.Decoder, "__call__", side_effect=RuntimeError(words)):
        assert is_too_large_to_decode(workload.columns([0.5]))


def test_a_key_that_a_model_does_not_take_makes_no_more_points():
    points = plan("model=wan_mini,flux_mini,dit_mini", "workload.frames=5,9", "workload.prompt=a,b").points
    assert [point.labels["model"] for point in points].count("wan_mini") == 4
    assert [point.labels["model"] for point in points].count("flux_mini") == 2
    assert [point.labels["model"] for point in points].count("dit_mini") == 1


def test_width_follows_a_height_that_is_given():
    assert config_of("model=wan")["workload"]["width"] == 832
    assert config_of("model=wan", "workload.height=320")["workload"]["width"] == 320


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("wan", "workload.frames=80", "not 1 more than a multiple of 4; try 77 or 81"),
        ("wan", "workload.frames=0", "workload.frames=0 is out of range"),
        ("wan", "workload.frames=4097", "has positions for 4093"),
        ("sd3", "workload.height=4096", "sd3 has positions for 3072"),
        ("flux", "workload.width=1000", "not a multiple of 16.*try 992 or 1008"),
        ("flux", "workload.text_tokens=0", "workload.text_tokens=0 is out of range"),
        ("flux", "model.balance_stages=even", "not one of: blocks, weights"),
        ("flux", "model.transformer.patch_size=0", "patch_size=0 must be a whole number, 1 or more"),
        ("flux", "model.frames=5", "flux makes no video"),
        ("flux", "model.class_label=5", "flux has no classes"),
        ("qwen_image", "model.frames=5", "qwen_image makes no video"),
        ("qwen_image", "+model.transformer.zero_cond_t=true", "runs no transformer with zero_cond_t"),
        ("hunyuan_video", "workload.frames=128", "try 125 or 129"),
        ("hunyuan_video", "model.transformer.patch_size_t=2", "a token lies in one frame"),
        ("z_image", "model.transformer.n_heads=0", "n_heads=0 must be a whole number"),
        ("wan22", "model.pipeline.boundary_ratio=875", "from 0 to 1"),
        ("wan22_5b", "workload.height=720", "not a multiple of 32"),
        ("flux", "model.geometry=nowhere.Mine", "model.geometry=nowhere.Mine cannot be imported"),
        ("dit", "workload.class_label=1000", "it must be 0 to 999"),
    ],
)
def test_bad_input_names_the_key_and_the_fix(model, override, message):
    with pytest.raises(BadInput, match=message):
        plan(f"model={model}", override)
