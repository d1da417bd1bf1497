"""`model.lora` on one rank, against diffusers and PEFT. test_strategies.py has it under each layout."""

import copy
import sys

import peft
import pytest
import torch

from tests.support import plan, rel_error
from tests.workloads.diffusion.models import originals
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from tests.workloads.diffusion.models.loras import everywhere, kohya, pair, save
from tests.workloads.diffusion.models.reference import generate
from workloads.diffusion.spec import DiffusionSpec
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput

Q = "transformer.transformer_blocks.0.attn.to_q"
CLIP = "lora_te1_text_model_encoder_layers_0"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_and_moved(saved, name, pipeline, *overrides):
    ours = output_of(prepared(saved, name, *overrides))
    assert rel_error(ours, generate(name, pipeline)[0]) < 1e-4
    assert rel_error(ours, generate(name, saved.pipelines[name])[0]) > 3e-3


def flux_kohya():
    block = "lora_unet_double_blocks_0"
    return kohya(f"{block}_img_attn_qkv", 32, 96) | kohya(f"{block}_txt_mlp_0", 32, 128, alpha=1)


def flux_xlabs():
    block, ends = "double_blocks.1.processor", ("down", "up")
    return pair(f"{block}.qkv_lora1", 32, 96, ends=ends) | pair(f"{block}.proj_lora1", 32, 32, ends=ends)


def clip_kohya():
    return kohya(f"{CLIP}_self_attn_out_proj", 8, 8) | kohya(f"{CLIP}_mlp_fc1", 8, 16)


def wan_original():
    block = "diffusion_model.blocks.1"
    tensors = kohya(f"{block}.self_attn.v", 32, 32) | {f"{block}.self_attn.v.diff_b": torch.randn(32)}
    tensors |= kohya(f"{block}.ffn.0", 32, 48, alpha=None) | {f"{block}.ffn.0.diff_b": torch.randn(48)}
    return tensors | {f"{block}.norm3.diff": torch.zeros(32)}  # diffusers drops it, and it is all zeros


def wan_musubi():
    sizes = {f"{kind}_attn_{x}": (32, 32) for kind in ("self", "cross") for x in "qkvo"}
    sizes |= {"ffn_0": (32, 48), "ffn_2": (48, 32)}
    return {
        k: x for name, size in sizes.items() for k, x in kohya(f"lora_unet_blocks_0_{name}", *size).items()
    }


def wan_distilled():
    """As step distillations are published: factors for linear layers, and differences for the rest."""
    tensors = {}
    for key, weight in originals.wan().items():
        layer, _, kind = f"diffusion_model.{key}".rpartition(".")
        if kind == "weight" and weight.ndim == 2 and "head" not in key:
            tensors |= kohya(layer, *reversed(weight.shape), alpha=None)
        else:
            suffix = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[kind]
            tensors[f"{layer}.{suffix}"] = 0.05 * torch.randn_like(weight)
    return tensors


FORMATS = {
    "diffusers": ("sd3", lambda pipeline: everywhere(pipeline.transformer)),
    "alphas": (
        "flux",
        lambda _: pair(Q, 32, 32, alpha=6) | pair("transformer.x_embedder", 16, 32, 4, alpha=1),
    ),
    "kohya": ("flux", lambda _: flux_kohya()),
    "kohya, CLIP alone": ("flux", lambda _: clip_kohya()),
    "kohya with CLIP": ("flux", lambda _: flux_kohya() | clip_kohya()),
    "xlabs": ("flux", lambda _: flux_xlabs()),
    "original Wan": ("wan", lambda _: wan_original()),
    "distilled Wan": ("wan", lambda _: wan_distilled()),
    "musubi": ("wan", lambda _: wan_musubi()),
}


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_gives_what_load_lora_weights_gives(form, saved, tmp_path):
    name, make = FORMATS[form]
    pipeline = copy.deepcopy(saved.pipelines[name])
    file = save(tmp_path / "lora.safetensors", make(pipeline))
    pipeline.load_lora_weights(file)
    assert_same_and_moved(saved, name, pipeline, f"model.lora={file}")


def test_the_differences_that_diffusers_leaves_out_are_named(saved, tmp_path, capsys):
    tensors = wan_original() | {"diffusion_model.blocks.1.norm3.diff": torch.ones(32)}
    prepared(saved, "wan", f"model.lora={save(tmp_path / 'lora.safetensors', tensors)}")
    assert "as in diffusers, without diffusion_model.blocks.1.norm3.diff\n" in capsys.readouterr().err


def test_each_of_two_transformers_takes_its_own_lora(saved, tmp_path, capsys):
    pipeline = copy.deepcopy(saved.pipelines["wan22"])
    high, low = (save(tmp_path / f"{noise}.safetensors", wan_distilled()) for noise in ("high", "low"))
    pipeline.load_lora_weights(high, adapter_name="high")
    pipeline.load_lora_weights(low, adapter_name="low", load_into_transformer_2=True)
    pipeline.set_adapters(["high", "low"], [1, 0.5])
    pair = f"model.lora={high}", f"model.lora_2={low}", "model.lora_scale_2=0.5"
    assert_same_and_moved(saved, "wan22", pipeline, *pair)
    assert "of two transformers" not in capsys.readouterr().err
    (point,) = plan("model=wan22_mini", *pair).points
    assert point.weights == f"random + lora {high} + lora_2 {low} × 0.5"


@pytest.mark.parametrize(("key", "which"), [("lora", "first"), ("lora_2", "second")])
def test_loras_for_only_one_of_two_transformers_are_remarked_on(key, which, saved, tmp_path, capsys):
    config = prepared(saved, "wan22", f"model.{key}={save(tmp_path / 'a.safetensors', wan_original())}")
    (warning,) = Diffusion(config, rank_of(config)).warnings()
    assert f"only the {which} of two transformers" in warning
    assert warning in capsys.readouterr().err


def trained(targets, **options):
    return peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False, **options)


def test_a_folder_that_diffusers_saved_has_its_alphas_in_the_metadata(saved, tmp_path):
    trainer, layers = copy.deepcopy(saved.pipelines["sd3"]), {}
    configs = {
        "transformer": trained(["to_v", "pos_embed.proj"], use_rslora=True, alpha_pattern={"1.attn.to_v": 1}),
        "text_encoder_2": trained(["v_proj", "fc2"]),
    }
    for part, config in configs.items():
        getattr(trainer, part).add_adapter(config)
        layers[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(getattr(trainer, part))
        layers[f"{part}_lora_adapter_metadata"] = config.to_dict()
    trainer.save_lora_weights(tmp_path, **layers)
    save(tmp_path / "earlier.safetensors", pair(Q, 32, 32))

    pipeline = copy.deepcopy(saved.pipelines["sd3"])
    pipeline.load_lora_weights(tmp_path)
    assert_same_and_moved(saved, "sd3", pipeline, f"model.lora={tmp_path}")


def test_a_folder_that_peft_saved_serves_a_pipeline_with_no_lora_loader(saved, tmp_path):
    pipeline = copy.deepcopy(saved.pipelines["sigma"])
    tuned = peft.get_peft_model(pipeline.transformer, trained(["to_k", "to_v", "ff.net.2"]))
    tuned.save_pretrained(tmp_path)
    assert_same_and_moved(saved, "sigma", pipeline, f"model.lora={tmp_path}")


def test_a_transformers_own_save_has_no_prefix(saved, tmp_path):
    pipeline = copy.deepcopy(saved.pipelines["wan"])
    pipeline.transformer.add_adapter(trained(["to_v"]))
    pipeline.transformer.save_lora_adapter(tmp_path)
    assert_same_and_moved(saved, "wan", pipeline, f"model.lora={tmp_path}")


def test_several_add_up_each_at_its_scale_and_are_read_without_peft(saved, tmp_path, monkeypatch):
    pipeline = copy.deepcopy(saved.pipelines["flux"])
    first = save(tmp_path / "a.safetensors", flux_kohya() | clip_kohya())
    second = save(tmp_path / "b/pytorch_lora_weights.bin", everywhere(pipeline.transformer)).parent
    pipeline.load_lora_weights(first, adapter_name="a")
    pipeline.load_lora_weights(second, weight_name="pytorch_lora_weights.bin", adapter_name="b")
    pipeline.set_adapters(["a", "b"], [1.5, -0.5])
    expected = generate("flux", pipeline)[0]

    with monkeypatch.context() as without_peft:
        for module in [name for name in sys.modules if name.partition(".")[0] == "peft"]:
            without_peft.setitem(sys.modules, module, None)
        config = prepared(saved, "flux", f"model.lora=[{first},{second}]", "model.lora_scale=[1.5,-0.5]")
    assert rel_error(output_of(config), expected) < 1e-4


def test_a_warm_rank_does_not_keep_an_earlier_points_lora(saved):
    lora = f"model.lora={saved.root / 'wan.safetensors'}"
    configs = [prepared(saved, "wan", *more) for more in ([lora], [lora, "model.lora_scale=0.5"], [])]
    warm = rank_of(configs[0])
    full, half, none = (output_of(config, warm) for config in configs)
    assert rel_error(none, generate("wan", saved.pipelines["wan"])[0]) < 1e-4
    assert min(rel_error(half, full), rel_error(half, none)) > 1e-2


def test_points_are_told_apart_by_their_weights(saved):
    file = saved.root / "flux.safetensors"
    points = plan(f"model.lora=null,{file},[{file}]", "model.lora_scale=1,0.5").points
    assert [point.weights for point in points] == [
        "scenes",
        f"scenes + lora {file}",
        f"scenes + lora {file} × 0.5",
    ]


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        (
            "flux",
            lambda: pair(Q, 32, 32) | {f"{Q}.dora_scale": torch.ones(32)},
            r"dora_scale \(DoRA\) would not",
        ),
        ("sd3", lambda: pair(Q, 32, 32) | {f"{Q}.lora_magnitude_vector": torch.ones(32)}, r"\(DoRA\)"),
        ("sd3", lambda: {f"{Q}.lokr_w1": torch.ones(4, 4), f"{Q}.lokr_w2": torch.ones(8, 8)}, "LyCORIS"),
        (
            "flux",
            lambda: flux_kohya() | kohya("text_encoders.t5xxl.transformer.encoder.block.0.q", 32, 16),
            r"t5xxl.* \(for a text encoder\) and 1 more would not be applied; remove",
        ),
        ("flux", lambda: flux_kohya() | kohya("lora_unet_img_in", 16, 32), "lora_unet_img_in.* would not be"),
        ("sd3", lambda: pair(Q, 32, 32, alpha=1), "to_q.alpha would not be applied"),
        ("wan", lambda: pair(Q, 32, 32), "this WanTransformer3DModel has no layer transformer_blocks.0"),
        ("flux", lambda: pair(Q, 64, 32), r"to_q is \[32, 64\], and this .* is \[32, 32\]"),
        ("flux", lambda: kohya(f"{CLIP}_mlp_fc1", 8, 9), r"fc1 is \[9, 8\], and this CLIPTextModel's"),
        ("flux", lambda: {f"{Q}.lora_A.weight": torch.ones(2, 32)}, "no tensor .*to_q.lora_B.weight"),
        ("flux", lambda: {"proj_out.weight": torch.ones(2, 2)}, "so it is no LoRA"),
        ("flux", lambda: kohya("lora_unet_down_blocks_0_proj_in", 8, 8), "no LoRA that diffusers reads"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(name, tensors, message, saved, tmp_path):
    file = save(tmp_path / "lora.safetensors", tensors())
    with pytest.raises(BadInput, match=message) as error:
        prepared(saved, name, f"model.lora={file}")
    assert str(error.value).startswith(f"model.lora={file}")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.lora=gone.safetensors"], "gone.safetensors: no such file"),
        (["model.lora=gone"], "is no file or folder, nor a hub id"),
        (["model.lora_2=a.safetensors"], "model.lora_2 is for a second transformer"),
        (["model.lora=3"], "must be a file, a folder or a hub id"),
        (["model.lora=."], "has 3 weights files; name one, as .*a.safetensors"),
        (["model.lora=empty"], "holds none"),
        (["model.lora=cut.safetensors"], "cut short"),
        (["model.lora=clip.safetensors"], "changes a text encoder too, which needs model.checkpoint"),
        (["model.lora=a.safetensors", "model.lora_scale=high"], "must be a number"),
        (["model.lora=a.safetensors", "model.lora_scale=nan"], "must be a number"),
        (["model.lora=a.safetensors", "model.lora_scale=[1,2]"], "one number, or one for each"),
    ],
)
def test_bad_keys_are_named(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.safetensors", pair(Q, 128, 128))
    save(tmp_path / "clip.safetensors", clip_kohya())
    (tmp_path / "cut.safetensors").write_text("version 1")
    (tmp_path / "empty").mkdir()
    with pytest.raises(BadInput, match=message):
        DiffusionSpec.fetch(config_of("model=flux_mini", *overrides))
