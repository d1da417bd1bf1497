"""What `export` says and refuses, on made-up rows."""

import ast
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from launcher.export.page import ENGINES
from results import units
from tests.launcher.export.rows import NASTY, commands, export, launch_line, row
from tests.results.made_up import MadeUp
from tests.support import ROOT

FLUX = ("model=flux", "parallel.ulysses=2")
WAN = ("model=wan", "parallel.ulysses=2")
WAN_14B = {"model__checkpoint": "Wan-AI/Wan2.1-T2V-14B-Diffusers"}
SMALL = ("workload.height=512", "workload.width=512")
COMMIT = "c0ffee" * 6


@pytest.mark.parametrize("to", ENGINES)
def test_the_time_is_said_to_be_ours(to, tmp_path):
    done = export(*row(tmp_path, *WAN, **WAN_14B), to)
    said = done.said
    assert max(map(len, done.text.split("\n"))) <= 100
    assert "It took 1.50 s on 2 ranks (Card). That is shardsweep's own time" in said
    assert ("and not this program's" if to == "python" else f"and not that of {ENGINES[to].NAME}") in said


def test_fp8_is_carried_by_parallelize_and_said_to_be_left_out_elsewhere(tmp_path):
    quantized = row(tmp_path, *FLUX, "quantize=fp8")
    assert 'quantize="fp8")\npipe.to(device)' in export(*quantized, "python").text
    assert "quantize" in export(*quantized, "sglang").said


def test_a_forecast_is_called_one(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "launcher=forecast", "model=flux", "parallel.ring=16")
    done = export(sweep.path, sweep.predict("ring16", 2.0, peak=10**11, nodes=2), "python")
    assert "is a forecast, and no measurement: 2.00 s on 16 ranks" in done.said
    assert "not to fit in memory" in done.said
    assert "It took" not in done.said
    [started] = commands(launch_line(done.text), tmp_path)
    assert started.argv[1:5] == [
        "--nnodes=2",
        "--node_rank=1",
        "--master_addr=127.0.0.1",
        "--nproc_per_node=8",
    ]


def test_a_row_whose_vae_ran_out_of_memory_says_so(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "model=flux")
    point = sweep.finish("single", 2.0, columns={"decode_error": "out of memory"})
    assert "VAE ran out of memory" in export(sweep.path, point, "python").said


@pytest.mark.parametrize(
    ("to", "overrides", "reason"),
    [
        ("python", "model=flux parallel.pipefusion=2", "it lacks pipefusion=2"),
        ("python", "model=flux parallel.data=2 workload.batch_size=2", "it lacks data=2"),
        ("python", "model=dit workload.height=512", "DiTPipeline takes no size"),
        ("python", "model=wan_mini parallel.ulysses=8", "12 heads of Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
        ("python", "workload=attention", "it ran workload=attention, which is no diffusion pipeline"),
        ("diffusers", "model=pixart parallel.ulysses=2", "lacks ulysses=2 for PixArtAlphaPipeline"),
        ("diffusers", "model=wan parallel.tensor=2", "lacks tensor=2 for WanPipeline"),
        ("diffusers", "model=flux parallel.ring=2 dtype=float32", "takes only 16 bits"),
        ("diffusers", "model=flux parallel.ring=2 parallel.ulysses=3", "4096 tokens do not give them"),
        ("xdit", "model=dit", "DiTPipeline is not among"),
        ("xdit", "model=flux parallel.tensor=2", "lacks tensor=2 for FluxPipeline"),
        ("xdit", "model=wan22_5b parallel.cfg=2", "lacks cfg=2 for WanPipeline"),
        ("xdit", "model=pixart parallel.patch=2", "lacks patch=2"),
        ("xdit", "model=flux_schnell", "no FluxPipeline but black-forest-labs/FLUX.1-dev"),
        ("xdit", "model=flux parallel.pipefusion=2 parallel.num_patches=4", "as many patches as stages"),
        ("sglang", "model=pixart", "PixArtAlphaPipeline is not among"),
        ("sglang", "model=sd3 parallel.ulysses=2", "lacks ulysses=2 for StableDiffusion3Pipeline"),
        ("sglang", "model=flux parallel.patch=2", "it has only full_sync"),
        ("vllm-omni", "model=flux parallel.ulysses=2", "lacks ulysses=2 for FluxPipeline"),
        ("vllm-omni", "model=wan parallel.ring=2 launcher=slurm launcher.gpus_per_node=1", "on one node"),
    ],
)
def test_what_an_engine_lacks_is_refused(to, overrides, reason, tmp_path):
    done = export(*row(tmp_path, *overrides.split()), to)
    assert (done.status, done.text, done.error.count("\n")) == (2, "", 1)
    assert reason in done.error


def test_a_row_that_went_wrong_is_refused(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "model=flux", "degree=1,2,4,5")
    sweep.finish("single", 1)
    for point, reason in [
        (sweep.finish("ulysses2", 1, error=0.5), "its status is wrong: "),
        (sweep.fail("ulysses4", "failed", "rank 3 crashed"), "its status is failed: rank 3 crashed"),
        (sweep.point("ulysses5").id, "its status is skipped: "),
        ("ulysses2", "no such point; did you mean 01-ulysses2?"),
    ]:
        done = export(sweep.path, point, "python")
        assert (done.status, done.text) == (2, "")
        assert reason in done.error


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        ("model=flux", "loads black-forest-labs/FLUX.1-dev, which has the same architecture"),
        ("model=sd3", "stable-diffusion-3-medium-diffusers, which has the same architecture"),
        ("model=flux_schnell", "FLUX.1-schnell, which has the same architecture"),
        ("model=flux model.transformer.num_layers=2", "another size of model"),
        ("model=pixart_mini", "PixArt-XL-2-1024-MS. That is another size of model"),
    ],
)
def test_a_published_checkpoint_stands_in_for_none(overrides, note, tmp_path):
    done = export(*row(tmp_path, *overrides.split()), "python")
    assert note in done.said
    assert note in done.error, "whoever sends the program to a file should see it too"
    assert "pipe.scheduler" not in done.text, "pixart_mini's own would spoil the published model"


def test_folders_of_the_first_release_export(tmp_path):
    measured = export(ROOT / "tests/fixtures/format-1", "01-ulysses2", "python")
    assert "It took 208.1 ms" in measured.said
    assert "parallelize(pipe, ulysses=2)" in measured.text
    assert "--nnodes=2" in launch_line(measured.text)
    pending = export(ROOT / "tests/fixtures/release-0.1/local", "03-ulysses2", "xdit")
    assert "This row is pending: shardsweep has neither timed it" in pending.said
    assert "workload=Sum" in export(ROOT / "tests/fixtures/release-0.1/local", "01-tensor2", "xdit").error


@pytest.mark.parametrize("to", ["xdit", "sglang", "vllm-omni"])
def test_text_stays_text_in_a_command(to, tmp_path):
    text = {
        "workload__prompt": NASTY,
        "workload__negative_prompt": "-b\n$x",
        "env": {"NCCL_DEBUG_FILE": NASTY},
    }
    done = export(*row(tmp_path, *WAN, **WAN_14B, **text), to)
    calls = commands(done.text, tmp_path)
    flag = {"xdit": "--negative_prompt", "sglang": "--negative-prompt", "vllm-omni": "negative_prompt"}[to]
    assert {f"{'--' * (to != 'vllm-omni')}prompt={NASTY}", f"{flag}=-b\n$x"} <= set(calls[-1].argv)
    assert calls[0].variable == NASTY
    assert "\x1b" not in done.text
    assert not (tmp_path / "made").exists()


def test_text_stays_text_in_a_request(tmp_path):
    done = export(*row(tmp_path, "model=flux", workload__prompt=NASTY), "vllm-omni")
    assert json.loads(commands(done.text, tmp_path)[-1].argv[-1])["prompt"] == NASTY


def test_text_stays_text_in_a_program(tmp_path):
    text = {"workload__prompt": NASTY, "model__checkpoint": f"/{NASTY}", "model__adapter": NASTY}
    done = export(*row(tmp_path, *FLUX, **text, env={"NCCL_DEBUG_FILE": NASTY}), "python")
    tree = ast.parse(done.text.encode())
    assert {NASTY, f"/{NASTY}"} <= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert isinstance(tree.body[0], ast.Import), "nothing may leave the comments"
    assert commands(launch_line(done.text), tmp_path)[0].variable == NASTY


@pytest.mark.parametrize("to", ["python", "sglang"])
def test_a_secret_is_left_out_by_name(to, tmp_path):
    env = {"HF_TOKEN": "hunter2-hunter2", "PROXY": "http://me:hunter2@127.0.0.1", "NCCL_PROTO": "LL"}
    done = export(*row(tmp_path, *FLUX, env=env), to)
    assert "NCCL_PROTO=LL " in done.text
    assert "cannot name them: HF_TOKEN, PROXY." in done.said
    assert "hunter2" not in done.text + done.error
    assert "SECRET_" not in done.text


ON_HUB = {
    "model__checkpoint": "black-forest-labs/FLUX.1-dev",
    "model__revision": COMMIT,
    "model__transformer_from": f"me/tuned@{COMMIT}/v1/tuned.safetensors",
    "model__lora": [f"me/ink@{COMMIT}/ink.safetensors", "/loras/b.safetensors"],
    "model__lora_scale": [0.5, 2.0],
}


def test_a_program_pins_what_is_on_the_hub(tmp_path):
    done = export(*row(tmp_path, *FLUX, **ON_HUB), "python")
    source = ast.unparse(ast.parse(done.text))
    assert f"from_pretrained('black-forest-labs/FLUX.1-dev', revision='{COMMIT}', transformer=" in source
    assert f"hf_hub_download('me/tuned', 'v1/tuned.safetensors', revision='{COMMIT}')" in source
    assert f"load_lora_weights('me/ink', weight_name='ink.safetensors', revision='{COMMIT}')" in source
    assert "Not carried" not in done.said


@pytest.mark.parametrize(
    ("to", "left"),
    [
        ("xdit", "model.revision model.transformer_from model.lora dtype workload.attention"),
        ("sglang", "model.transformer_from model.lora workload.attention max_sequence_length"),
        (
            "vllm-omni",
            "model.revision model.transformer_from model.lora workload.attention max_sequence_length",
        ),
    ],
)
def test_what_is_not_carried_is_named(to, left, tmp_path):
    overrides = "model=flux dtype=float16 workload.text_tokens=64 workload.attention=flash"
    done = export(*row(tmp_path, *overrides.split(), **ON_HUB), to)
    listed = done.error.partition("Not carried: ")[2].split("; ")
    names = [one.partition("=")[0] for one in listed]
    assert [name for name in names if "scheduler" not in name] == left.split()
    assert "model.scheduler.shift" in names, "the checkpoint is not here to show that this is its own"


@pytest.mark.parametrize("to", ["xdit", "sglang", "vllm-omni"])
def test_a_command_gives_no_lora_to_the_wrong_one_of_two_transformers(to, tmp_path):
    lora = {"model__lora": "/ink/adapter_model.safetensors", "model__lora_scale": 1.0}
    assert "Not carried: model.lora=" in export(*row(tmp_path, "model=wan22", **lora), to).said
    done = export(*row(tmp_path, "model=wan22", model__lora_2="/b.safetensors", model__lora_scale_2=1.0), to)
    assert done.status == 2 and "model.lora_2" in done.error


@pytest.mark.parametrize(
    ("to", "word"),
    [("xdit", "--guidance_scale_2 "), ("sglang", "--guidance-scale-2 "), ("vllm-omni", "guidance_scale_2=")],
)
@pytest.mark.parametrize(("second", "expected"), [(1.5, 1.5), (None, 4.0)])
def test_the_second_transformers_guidance_is_carried(to, word, second, expected, tmp_path):
    done = export(*row(tmp_path, "model=wan22", workload__guidance_2=second), to)
    assert f"{word}{expected}" in done.text and "guidance_scale_2" not in done.said


@pytest.mark.parametrize("model", ["wan22", "wan22_5b", "flux2_klein", "z_image", "hunyuan_video"])
def test_xdit_takes_the_newer_models(model, tmp_path):
    done = export(*row(tmp_path, f"model={model}", "parallel.ulysses=2", *SMALL), "xdit")
    assert done.status == 0 and "Not carried" not in done.said, done.error


def test_vllm_omni_waits_for_a_long_video(tmp_path):
    text = export(*row(tmp_path, *WAN), "vllm-omni").text
    assert float(commands(text, tmp_path, "VLLM_OMNI_VIDEO_SYNC_TIMEOUT")[0].variable) > 10 * 3600


def test_diffusers_splits_both_transformers_of_a_published_checkpoint(tmp_path):
    text = export(*row(tmp_path, "model=wan22", "parallel.ulysses=2"), "diffusers").text
    assert "pipe.transformer_2.enable_parallelism" in text


def test_a_program_says_what_it_adds_to_a_gpu(tmp_path):
    for name in ("text_encoder", "text_encoder_2"):
        (folder := tmp_path / "flux" / name).mkdir(parents=True)
        save_file({"weight": np.ones((500, 1000), np.float32)}, folder / "model.safetensors")
    said = export(*row(tmp_path, *FLUX, model__checkpoint=str(tmp_path / "flux")), "python").said
    assert "each GPU holds any text encoders and the VAE" in said and f"take {units.size(2 * 10**6)}." in said


def test_a_program_loads_each_picture_of_a_list(tmp_path):
    call = {"image": ["/a.png", "/b.png"]}
    text = export(
        *row(tmp_path, "workload=pipeline", "workload.factory=a:b", workload__call=call), "python"
    ).text
    assert 'image=[diffusers.utils.load_image("/a.png"), diffusers.utils.load_image("/b.png")]' in text


def test_float8_scales_are_not_dropped_in_silence(tmp_path):
    save_file({"proj_out.scale_weight": np.ones(1)}, file := tmp_path / "fp8.safetensors")
    assert "float8 scales" in export(*row(tmp_path, *FLUX, model__transformer_from=str(file)), "python").error


def test_a_row_of_several_prompts_exports_its_first(tmp_path):
    done = export(*row(tmp_path, *FLUX, workload__prompt="one", workload__prompts="/prompts.txt"), "sglang")
    assert "--prompt one " in done.text
    assert "Not carried: workload.prompts=/prompts.txt." in done.said
