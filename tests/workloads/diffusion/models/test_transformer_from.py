"""`model.transformer_from`, against `from_pretrained` and `from_single_file`."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from tests.support import plan, rel_error
from tests.workloads.diffusion.models import originals
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from tests.workloads.diffusion.models.loras import everywhere, save
from tests.workloads.diffusion.models.pipelines import edit_json, scrambled
from tests.workloads.diffusion.models.reference import generate
from workloads.diffusion.engine import blocks
from workloads.diffusion.loading import files, weights
from workloads.diffusion.loading.lazy import Lazy
from workloads.diffusion.loading.stored import renamed
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.spec import DiffusionSpec
from workloads.spec import BadInput


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_runs_as(transformer, saved, name, *overrides):
    pipeline = copy.copy(saved.pipelines[name])
    vars(pipeline)["transformer"] = transformer
    ours = output_of(prepared(saved, name, *overrides))
    assert rel_error(ours, generate(name, pipeline)[0]) < 1e-4
    assert rel_error(ours, generate(name, saved.pipelines[name])[0]) > 1e-2


def from_single_file(saved, name, file):
    kind = type(saved.pipelines[name].transformer)
    return kind.from_single_file(file, config=str(saved.root / name), subfolder="transformer")


@pytest.mark.parametrize("within", ["", "transformer"])
def test_a_folder_brings_its_config_and_the_checkpoints_weights_are_not_needed(
    within, saved, copy_of, tmp_path
):
    theirs = saved.pipelines["flux"].transformer
    tuned = scrambled(type(theirs).from_config(theirs.config, num_layers=1))
    tuned.save_pretrained(tmp_path / "tuned" / within)
    base = copy_of("flux")
    for file in base.glob("transformer/*" if within else "transformer/diffusion*"):
        file.unlink()
    overrides = f"model.checkpoint={base}", f"model.transformer_from={tmp_path / 'tuned'}"
    assert_runs_as(tuned, saved, "flux", *overrides)


def as_whole_pipeline(tensors):
    others = {
        "first_stage_model.decoder.conv_in.bias": torch.ones(8),
        "text_encoders.clip_l.x": torch.ones(8),
    }
    return {f"model.diffusion_model.{key}": x for key, x in tensors.items()} | others


@pytest.mark.parametrize(
    ("name", "file", "make"),
    [
        ("sd3", "a.safetensors", lambda _: as_whole_pipeline(originals.sd3())),
        ("wan", "a.safetensors", lambda _: originals.wan()),
        ("flux2", "a.safetensors", lambda _: originals.flux2()),
        ("z_image", "a.safetensors", lambda _: originals.z_image()),
        ("z_image", "a.safetensors", lambda net: scrambled(copy.deepcopy(net)).state_dict()),
        ("qwen", "a.safetensors", lambda net: scrambled(copy.deepcopy(net)).state_dict()),
        ("sd3", "a.ckpt", lambda _: {"state_dict": originals.sd3(), "epoch": 3}),
        ("flux", "a.safetensors", lambda net: scrambled(copy.deepcopy(net)).state_dict()),
    ],
)
def test_a_single_file_gives_what_from_single_file_gives(name, file, make, saved, tmp_path):
    path = tmp_path / file
    (torch.save if path.suffix == ".ckpt" else save_file)(make(saved.pipelines[name].transformer), path)
    assert_runs_as(from_single_file(saved, name, str(path)), saved, name, f"model.transformer_from={path}")


def test_hunyuans_original_names_give_what_from_single_file_gives(saved, copy_of, tmp_path):
    edit_json((base := copy_of("hunyuan")) / "transformer/config.json", num_single_layers=0)
    save_file(originals.hunyuan(), path := tmp_path / "a.safetensors")
    kind = type(saved.pipelines["hunyuan"].transformer)
    net = kind.from_single_file(str(path), config=str(base), subfolder="transformer")
    assert_runs_as(net, saved, "hunyuan", f"model.checkpoint={base}", f"model.transformer_from={path}")


@pytest.mark.parametrize("name", ["z_image", "flux"])
def test_a_file_under_diffusers_names_is_told_which_tensor_it_lacks(name, saved, tmp_path):
    tensors = saved.pipelines[name].transformer.state_dict()
    lost, _ = tensors.popitem()
    with pytest.raises(BadInput, match=f"has no tensor {lost}"):
        prepared(saved, name, f"model.transformer_from={save(tmp_path / 'a.safetensors', tensors)}")


def test_scaled_float8_in_the_original_format_with_a_lora(saved, tmp_path):
    stored, meant = originals.as_float8(originals.sd3(), "scale_weight")
    stored |= {"scaled_fp8": torch.zeros(2), "context_embedder.scale_input": torch.ones(())}
    save_file(as_whole_pipeline(stored), path := tmp_path / "a.safetensors")
    net = from_single_file(saved, "sd3", meant)
    lora = save(tmp_path / "lora.safetensors", everywhere(net))
    net.load_lora_adapter(str(lora))
    assert_runs_as(net, saved, "sd3", f"model.transformer_from={path}", f"model.lora={lora}")


def test_fluxs_original_names_convert_at_full_width_with_nothing_read():
    config = config_of(
        "model=flux", "model.transformer.num_layers=1", "model.transformer.num_single_layers=1"
    )
    with torch.device("meta"):
        net, tensors = weights.build(config["model"]["transformer"]), originals.flux()
    stored = {key: Lazy(x.shape, x.dtype, pytest.fail, frozenset([key])) for key, x in tensors.items()}
    converted = renamed(stored, net)
    assert {key: x.shape for key, x in converted.items()} == {k: x.shape for k, x in net.state_dict().items()}
    assert converted["single_transformer_blocks.0.proj_mlp.weight"].sources == {
        "single_blocks.0.linear1.weight"
    }


def test_a_stage_reads_only_its_own_blocks_of_a_single_file(saved, tmp_path, monkeypatch):
    save_file(originals.sd3(), path := tmp_path / "a.safetensors")
    config = prepared(saved, "sd3", f"model.transformer_from={path}")
    keys, read = [], files._read
    monkeypatch.setattr(files, "_read", lambda path, key: keys.append(key) or read(path, key))
    blocks.load(SD3, config, rank_of(config, pipefusion=(1, 2)))
    assert {key.split(".")[1] for key in keys if key.startswith("joint_blocks")} == {"2", "3"}


def test_with_no_checkpoint_the_transformer_runs_on_seeded_text(saved):
    folder = saved.root / "sigma/transformer"
    small = f"model.transformer_from={folder}", "workload.height=32", "workload.steps=2"
    (point,) = plan(*small, "device=cpu").points
    assert (point.weights, point.labels["model"]) == (f"transformer {folder}", "pixart")
    DiffusionSpec.fetch(point.config)
    rank = rank_of(point.config)
    assert output_of(point.config, rank).isfinite().all()
    held = rank.shelf._things["weights"][1][0]
    assert torch.equal(held.proj_out.weight, saved.pipelines["sigma"].transformer.proj_out.weight)
    with pytest.raises(BadInput, match=r"needs a VAE: add model\.checkpoint"):
        plan(*small, "workload.decode=true")
    with pytest.raises(BadInput, match="num_layers cannot be changed"):
        plan(*small, "model.transformer.num_layers=1")


def test_with_no_checkpoint_the_models_keys_describe_a_single_file(tmp_path):
    save_file(originals.wan(), path := tmp_path / "a.safetensors")
    wan = "model=wan", f"model.transformer_from={path}"
    with pytest.raises(BadInput, match=r"its config says .* a single file has no config"):
        DiffusionSpec.fetch(config_of(*wan))
    sizes = {
        "num_layers": 4,
        "num_attention_heads": 4,
        "attention_head_dim": 8,
        "ffn_dim": 48,
        "text_dim": 32,
    }
    DiffusionSpec.fetch(config_of(*wan, *(f"model.transformer.{key}={n}" for key, n in sizes.items())))


def a_file(make, name="a.safetensors"):
    return lambda folder, _: save(folder / name, make())


def a_folder(name, **changes):
    def made(_, copy_of):
        edit_json((folder := copy_of(name)) / "transformer/config.json", **changes)
        return folder

    return made


def a_pickle(folder, _):
    torch.save({"state_dict": originals.sd3(), "hook": pytest.fail}, folder / "a.ckpt")
    return folder / "a.ckpt"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder, _: folder / "gone.safetensors", "no such file"),
        (a_file(originals.sd3, "a.gguf"), r"quantized \(GGUF\)"),
        (a_file(originals.sd3, "a.txt"), "is no weights file"),
        (
            lambda *given: a_file(originals.sd3)(*given).parent,
            "no config.json.*name it, as in .*a.safetensors",
        ),
        (a_file(originals.wan), "diffusers cannot read it as a SD3Transformer2DModel"),
        (
            a_file(lambda: originals.sd3() | {"extra.weight": torch.ones(2)}),
            "has extra.weight, which .* not read",
        ),
        (a_file(lambda: {"x.lora_down.weight": torch.ones(2)}), "is a LoRA; give it as model.lora"),
        (a_pickle, "holds more than tensors"),
        (a_folder("flux"), "has FluxTransformer2DModel as its transformer.*; use model=flux$"),
        (a_folder("sd3", quantization_config={"bits": 4}), "quantized transformer"),
        (a_folder("sd3", joint_attention_dim=64), "joint_attention_dim=64, but .* are for 32"),
        (a_folder("sd3", in_channels=9), "also takes a picture or a mask"),
    ],
)
def test_what_will_not_load_is_refused_in_one_line(make, message, saved, copy_of, tmp_path):
    with pytest.raises(BadInput, match=message) as error:
        prepared(saved, "sd3", f"model.transformer_from={make(tmp_path, copy_of)}")
    assert str(error.value).startswith(f"model.transformer_from={tmp_path}")
    assert "\n" not in str(error.value)
