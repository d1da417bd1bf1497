"""Pipelines in the other forms that people have them in, and how their files are read."""

import copy
import shutil
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import rel_error
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from tests.workloads.diffusion.models.originals import as_float8
from tests.workloads.diffusion.models.pipelines import edit_json, image_vae, scrambled
from tests.workloads.diffusion.models.reference import generate
from workloads import memory
from workloads.diffusion.decode import Decoder
from workloads.diffusion.engine import blocks
from workloads.diffusion.loading import files, weights
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
QUERY = "blocks.0.attn1.to_q"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(saved, name, folder):
    return output_of(prepared(saved, name, f"model.checkpoint={folder}"))


@pytest.mark.parametrize(
    ("part", "suffix", "blocks"),
    [
        ("transformer", "weight_scale", lambda rows, columns: (1, 1)),
        ("transformer", "scale_weight", lambda rows, columns: (rows, 1)),
        ("transformer", "weight_scale_inv", lambda rows, columns: (rows // 8, columns // 16)),
        ("text_encoder", "scale_weight", lambda rows, columns: (1, 1)),
    ],
)
def test_float8_weights_are_multiplied_by_their_scales(part, suffix, blocks, saved, copy_of):
    folder, pipeline = copy_of("wan"), copy.deepcopy(saved.pipelines["wan"])
    (file,) = (folder / part).glob("*.safetensors")
    stored, meant = as_float8(load_file(file, backend="pread"), suffix, blocks)
    save_file(stored, file)
    getattr(pipeline, part).load_state_dict(meant, strict=False)
    ours = run(saved, "wan", folder)
    assert rel_error(ours, generate("wan", pipeline)[0]) < 1e-4
    assert rel_error(ours, generate("wan", saved.pipelines["wan"])[0]) > 1e-3


def add(folder, tensors):
    save_file(load_file(folder / WEIGHTS, backend="pread") | tensors, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{QUERY}.weight_scale_2": torch.ones(())}, "has .*weight_scale_2, which .* does not read"),
        ({f"{QUERY}.weight.absmax": torch.ones(4)}, "has .*absmax, which .* does not read"),
        ({f"{QUERY}.weight_scale": torch.ones(5)}, r"is \[5\], which does not divide its weight"),
        ({f"{QUERY}.weight_scale": torch.ones(32, 1, dtype=torch.uint8)}, "weight_scale, which .* not read"),
        ({f"{QUERY}.weight": torch.ones(32, 32, dtype=torch.int8)}, "is quantized; only float weights"),
    ],
)
def test_a_tensor_that_would_change_a_weight_is_not_passed_over(tensors, message, saved, copy_of):
    add(folder := copy_of("wan"), tensors)
    with pytest.raises(BadInput, match=message):
        prepared(saved, "wan", f"model.checkpoint={folder}")


def test_a_stray_tensor_is_named_once_and_the_rest_runs(saved, copy_of, capsys):
    add(folder := copy_of("sigma"), {"caption_projection.y_embedding": torch.ones(3, 32)})
    prepared(saved, "sigma", f"model.checkpoint={folder}", "workload.decode=true")
    assert rel_error(run(saved, "sigma", folder), generate("sigma", saved.pipelines["sigma"])[0]) < 1e-4
    assert capsys.readouterr().err.count("of the stored tensors: caption_projection.y_embedding") == 1


def test_a_transformer_saved_with_a_lora_attached_runs_once_the_advice_is_followed(saved, tmp_path):
    pipeline = copy.deepcopy(saved.pipelines["wan"])
    pipeline.transformer.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    expected = generate("wan", pipeline)[0]
    pipeline.save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"LoRA attached; call fuse_lora\(\) and unload_lora_weights\(\)"):
        run(saved, "wan", tmp_path)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(tmp_path)
    assert rel_error(run(saved, "wan", tmp_path), expected) < 1e-4


def test_a_variants_index_may_have_its_old_name(saved, copy_of):
    index = copy_of("schnell") / f"{WEIGHTS}.index.fp16.json"
    index.rename(index.with_name("diffusion_pytorch_model.safetensors.fp16.index.json"))
    expected = generate("schnell", saved.pipelines["schnell"])[0]
    assert rel_error(run(saved, "schnell", index.parents[1]), expected) < 1e-4


@pytest.mark.parametrize("others", [{"safe_serialization": False}, {"max_shard_size": "100KB"}])
def test_of_two_copies_we_read_the_one_that_from_pretrained_reads(others, saved, copy_of, tmp_path):
    folder, pipeline = copy_of("wan"), copy.deepcopy(saved.pipelines["wan"])
    if "safe_serialization" in others:
        (folder / WEIGHTS).rename(folder / WEIGHTS.replace(".safe", ".fp16.safe"))
    scrambled(pipeline.transformer).save_pretrained(tmp_path / "other", **others)
    shutil.copytree(tmp_path / "other", folder / "transformer", dirs_exist_ok=True)
    pipeline.transformer = type(pipeline.transformer).from_pretrained(folder / "transformer")
    assert rel_error(run(saved, "wan", folder), generate("wan", pipeline)[0]) < 1e-4


def tiny():
    sides = ("encoder", "decoder")
    sizes = {f"{side}_block_out_channels": [8, 8] for side in sides}
    return diffusers.AutoencoderTiny(**sizes, **{f"num_{side}_blocks": [1, 1] for side in sides})


def asymmetric():
    sizes = {f"{way}_block_out_channels": [8, 8] for way in ("down", "up")}
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AsymmetricAutoencoderKL(norm_num_groups=4, **sizes, **kinds)


def shifted():
    return image_vae(shift_factor=0.5)


@pytest.mark.parametrize(("name", "make"), [("flux", tiny), ("sigma", asymmetric), ("sigma", shifted)])
def test_another_vae_gives_the_pipelines_picture(name, make, saved, tmp_path):
    pipeline = copy.deepcopy(saved.pipelines[name])
    pipeline.register_modules(vae=scrambled(make()))
    pipeline.save_pretrained(tmp_path)
    if make is not shifted:  # as they were published
        edit_json(tmp_path / "vae/config.json", drop=["block_out_channels"])
    latent, pixels = generate(name, pipeline)
    assert rel_error(run(saved, name, tmp_path), latent) < 1e-4

    config = prepared(saved, name, f"model.checkpoint={tmp_path}", "workload.decode=true")
    workload = Diffusion(config, rank_of(config, directory=tmp_path / "points/0"))
    picture = Image.open(tmp_path / Decoder(workload.model, workload.rank)(latent)["image"])
    assert pixels[0].std() > 0.05
    assert np.abs(np.asarray(picture) - pixels[0] * 255).max() < 1


def test_a_vae_that_we_do_not_run_matters_only_to_decoding(saved, copy_of):
    edit_json((folder := copy_of("sigma")) / "vae/config.json", _class_name="ConsistencyDecoderVAE")
    prepared(saved, "sigma", f"model.checkpoint={folder}")
    with pytest.raises(BadInput, match=r"ConsistencyDecoderVAE as its vae.*set workload\.decode=false"):
        prepared(saved, "sigma", f"model.checkpoint={folder}", "workload.decode=true")


def test_no_file_is_mapped_while_its_weights_are_read(saved, copy_of, monkeypatch):
    folder, seen, mapped, safe_open = copy_of("wan"), set(), [], files.safe_open

    def watched(path, *args, **options):
        file = safe_open(path, *args, **options)
        seen.add(path.parent.name)
        mapped.extend(
            line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
        )
        return file

    monkeypatch.setattr(files, "safe_open", watched)
    run(saved, "wan", folder)
    assert (seen, mapped) == ({"transformer", "text_encoder", "vae"}, [])


def test_a_computed_crop_of_sd3s_positions_is_that_of_diffusers_table():
    config = config_of("model=sd3_mini", "model.transformer.num_layers=1")
    ours = blocks.load(SD3, config, rank_of(config))[0].pos_embed
    theirs = weights.build(config["model"]["transformer"]).pos_embed
    for size in [(6, 14), (128, 128), (2, 126)]:
        torch.testing.assert_close(ours.cropped_pos_embed(*size), theirs.cropped_pos_embed(*size))


@pytest.mark.parametrize("stored", [False, True])
def test_sd3s_whole_table_is_never_in_memory(stored, tmp_path):
    sizes = ["model.transformer.num_layers=1", "model.transformer.pos_embed_max_size=512"]
    model = (config := config_of("model=sd3_mini", *sizes))["model"]
    if stored:
        with torch.device("meta"):
            shapes = weights.build(model["transformer"]).state_dict()
        save_file({key: torch.zeros(x.shape) for key, x in shapes.items()}, tmp_path / "a.safetensors")
        model["transformer_from"] = str(tmp_path / "a.safetensors")
    cpu = torch.device("cpu")
    memory.reset_peak(cpu)
    before = memory.peak_bytes(cpu)
    blocks.load(SD3, config, rank_of(config))[0].pos_embed.cropped_pos_embed(32, 32)
    assert memory.peak_bytes(cpu) - before < 512**2 * 128 * 4 / 2
