"""Checkpoints in folders: what is taken from them, and what is said before any job when they will not do."""

import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.support import ROOT, plan, run_sweep
from tests.workloads.diffusion.models.local import config_of, rank_of
from tests.workloads.diffusion.models.pipelines import edit_json
from workloads.diffusion.loading.parts import Incomplete
from workloads.diffusion.spec import DiffusionSpec
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def prepare(model, folder, *overrides):
    config = config_of(f"model={model}", f"model.checkpoint='{folder}'", *overrides)
    DiffusionSpec.fetch(config)
    return config


@pytest.mark.parametrize(
    ("name", "model", "expected"),
    [
        ("flux", "flux_schnell", {"steps": 28, "text_tokens": 512, "guidance": 3.5}),
        ("schnell", "flux", {"steps": 4, "text_tokens": 256}),
        ("sigma", "pixart", {"text_tokens": 300, "height": 256, "width": 256}),
        ("sd3", "sd3", {"height": 16}),
    ],
)
def test_the_checkpoints_own_config_rules(name, model, expected, saved):
    assert prepare(model, saved.root / name)["workload"].items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "full", "mini"), [("sigma", "pixart", []), ("wan", "wan", ["model=wan_mini"])]
)
def test_a_checkpoint_under_a_mini_model_is_the_full_model_in_float32(name, full, mini, saved):
    checkpoint = f"model.checkpoint={saved.root / name}"
    assert config_of(*mini, checkpoint) == config_of(f"model={full}", checkpoint, "model.dtype=float32")
    assert config_of(*mini, checkpoint, "model.steps=7")["workload"]["steps"] == 7


def test_only_typed_scheduler_keys_go_over_the_checkpoints(copy_of):
    folder = copy_of("wan")
    edit_json(folder / "scheduler/scheduler_config.json", flow_shift=5.0)
    wan = ["model=wan", f"model.checkpoint={folder}"]
    classes = ["UniPCMultistepScheduler", "DPMSolverMultistepScheduler"]
    points = plan(*wan, f"model.scheduler._class_name={','.join(classes)}").points
    schedulers = [point.config["model"]["scheduler"] for point in points]
    assert [(one["_class_name"], one["flow_shift"]) for one in schedulers] == [(c, 5.0) for c in classes]
    assert config_of(*wan, "model.scheduler.flow_shift=3.0")["model"]["scheduler"]["flow_shift"] == 3.0
    with pytest.raises(BadInput, match="did you mean solver_order"):
        plan(*wan, "+model.scheduler.solver_ordr=3")


def test_an_omitted_argument_has_diffusers_default_not_the_presets(copy_of):
    folder = copy_of("wan")
    edit_json(folder / "transformer/config.json", drop=["num_layers", "patch_size"])
    net = config_of("model=wan", f"model.checkpoint={folder}")["model"]["transformer"]
    assert (net["num_layers"], net["patch_size"]) == (40, [1, 2, 2])


def test_planning_takes_neither_weights_nor_torch(saved, tmp_path):
    weights = shutil.ignore_patterns("*.safetensors", "tokenizer*")
    folder = shutil.copytree(saved.root / "wan", tmp_path / "wan", ignore=weights)
    script = (
        "import runpy, sys; sys.modules['torch'] = sys.modules['diffusers'] = None; "
        "runpy.run_module('launcher', run_name='__main__')"
    )
    args = ["model=wan", f"model.checkpoint={folder}", "dry_run=true", f"out={tmp_path / 'out'}"]
    args += [f"model.transformer_from={folder}", f"model.lora={saved.root / 'wan.safetensors'}"]
    process = subprocess.run([sys.executable, "-c", script, *args], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_another_architecture_is_told_the_model_that_fits(saved, tmp_path):
    sweep = run_sweep(tmp_path, "model=sd3", f"model.checkpoint={saved.root / 'flux'}")
    assert sweep.process.returncode == 2
    assert sweep.process.stderr.rstrip().endswith("loads a StableDiffusion3Pipeline; use model=flux")
    assert not sweep.path.exists()


def remove(pattern):
    return lambda folder: sorted(folder.glob(pattern))[0].unlink()


def write(file, text):
    return lambda folder: (folder / file).write_text(text)


def halve(file):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes()[:20_000])


def change(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def drop_a_tensor(folder):
    tensors = load_file(folder / WEIGHTS)
    save_file({key: x.clone() for key, x in tensors.items() if key != "proj_out.bias"}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("wan", shutil.rmtree, "neither a folder nor a hub id"),
        ("wan", remove("model_index.json"), "not a whole diffusers pipeline: no model_index.json"),
        ("wan", write("model_index.json", "[]"), "model_index.json is not a JSON object"),
        ("wan", write("vae/config.json", "{"), "vae/config.json is not JSON"),
        ("wan", change("model_index.json", _class_name="MochiPipeline"), "no built-in model loads it"),
        ("wan", change("model_index.json", boundary_ratio=0.875), "no transformer_2/config.json"),
        ("wan", change("transformer/config.json", _class_name="Other"), "has Other as its transformer"),
        ("wan", change("transformer/config.json", quantization_config={"bits": 4}), "quantized transformer"),
        (
            "wan",
            change("transformer/config.json", ffn_dim=64),
            r"is \[48, 32\], but its config says \[64, 32\]",
        ),
        (
            "wan",
            change("scheduler/scheduler_config.json", _class_name="Other"),
            "Other cannot drive wan",
        ),
        ("wan", remove(WEIGHTS), "no weights in transformer/"),
        ("wan", halve(WEIGHTS), f"{WEIGHTS} is cut short"),
        ("wan", write(WEIGHTS, "version 1\noid sha256:0\n"), "Git LFS pointer"),
        ("wan", drop_a_tensor, "transformer/ has no tensor proj_out.bias"),
        ("wan", remove("text_encoder/*.safetensors"), "no weights in text_encoder/"),
        ("wan", remove("tokenizer/tokenizer.json"), "no vocabulary in tokenizer/"),
        ("wan", write("tokenizer/tokenizer.json", '{"version": "1'), "tokenizer/tokenizer.json is cut short"),
        ("wan", change("model_index.json", text_encoder=[None, None]), "names no text_encoder"),
        ("wan", change("model_index.json", tokenizer=None), "names no tokenizer"),
        ("wan", change("model_index.json", text_encoder=["mine", "Encoder"]), "needs custom code, mine"),
        (
            "wan",
            change("vae/config.json", _class_name="Other", drop=["temperal_downsample"]),
            "Other as its vae",
        ),
        ("flux", change("model_index.json", text_encoder_2=[None, None]), "names no text_encoder_2"),
        ("flux", remove("transformer/*-00002-of-*"), "no transformer/diffusion_pytorch_model-00002-of-"),
        ("flux", write(f"{WEIGHTS}.index.json", "{}"), "index.json is damaged"),
        ("dit", halve("transformer/diffusion_pytorch_model.bin"), "model.bin is cut short"),
    ],
)
def test_a_checkpoint_that_will_not_do_is_named_with_its_fault(name, damage, message, copy_of):
    folder = copy_of(name)
    damage(folder)
    with pytest.raises(BadInput, match=message) as error:
        prepare(name, folder)
    assert str(error.value).startswith(f"model.checkpoint={folder}")
    assert "\n" not in str(error.value)


def test_a_text_encoder_that_lacks_tensors_does_not_run_on_random_ones(copy_of):
    folder = copy_of("wan")
    file = folder / "text_encoder/model.safetensors"
    save_file({key: x.clone() for key, x in load_file(file).items() if "final_layer_norm" not in key}, file)
    config = prepare("wan", folder)
    with pytest.raises(Incomplete, match=r"text_encoder has no tensor encoder\.final_layer_norm"):
        Diffusion(config, rank_of(config))


def test_the_vaes_weights_are_needed_only_to_decode(copy_of):
    folder = copy_of("wan")
    remove("vae/*.safetensors")(folder)
    prepare("wan", folder, "workload.decode=false")
    with pytest.raises(BadInput, match=r"no weights in vae/.*set workload\.decode=false"):
        prepare("wan", folder)


def test_a_single_file_is_no_checkpoint(saved):
    with pytest.raises(BadInput, match=r"is a file; it must be a folder.*model\.transformer_from"):
        prepare("wan", saved.root / "wan" / WEIGHTS)
