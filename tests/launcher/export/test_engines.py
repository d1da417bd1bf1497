"""Exported commands, as the engines' own parsers read them. A test is skipped without its engine."""

import importlib.util
import json
import os
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import diffusers
import pytest

from tests.launcher.export.rows import NASTY, commands, export, row

WORK = "seed=7 workload.height=256 workload.width=512 workload.steps=9 workload.guidance=2.5"
SAME = {"seed": 7, "num_inference_steps": 9}
SIZE = {"height": 256, "width": 512}
CALL = {"prompt": NASTY, "negative_prompt": " ", "true_cfg_scale": 2.5, "num_inference_steps": 9} | SIZE
PATIENCE = "VLLM_OMNI_VIDEO_SYNC_TIMEOUT"
PEFT = {"model__lora": "/loras/ink/adapter_model.safetensors", "model__lora_scale": 0.5}


def parse(to, package, rows, tmp_path, refused=()):
    """What the engine makes of each command of each row, given as overrides and changes to the plan.

    `refused` are commands that `export` declines to write, each with what the engine must say to it.
    """
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    given, variables = [], {}
    for overrides, config in rows:
        if "workload=pipeline" in overrides:
            done = export(*row(tmp_path, *overrides.split(), "seed=7", **config, workload__call=CALL), to)
        else:
            config = {"workload__prompt": NASTY} | config
            done = export(*row(tmp_path, *f"{WORK} {overrides}".split(), **config), to)
        assert done.status == 0, done.error
        calls = commands(done.text, tmp_path, PATIENCE)
        given += [call.argv for call in calls]
        variables |= {PATIENCE: calls[0].variable} if calls[0].variable else {}
    (tmp_path / "commands.json").write_text(json.dumps(given + [line.split() for line, _ in refused]))
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("parsers.py"),
        to,
        "commands.json",
        "parsed.json",
    ]
    env = os.environ | variables | {"HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    parsed = json.loads((tmp_path / "parsed.json").read_text())
    for (_, reason), theirs in zip(refused, parsed[len(given) :], strict=True):
        assert reason in theirs["refused"]
    return parsed[: len(given)]


def saved(tmp_path, pipeline):
    """A folder whose name tells an engine nothing."""
    folder = tmp_path / f"model{len(list(tmp_path.glob('model*')))}"
    for part in ("transformer", "vae"):
        (folder / part).mkdir(parents=True)
    (folder / "transformer/config.json").write_text("{}")
    net = ["diffusers", pipeline.replace("Pipeline", "Transformer2DModel")]
    index = {"_class_name": pipeline, "_diffusers_version": "0.43.0", "transformer": net}
    (folder / "model_index.json").write_text(json.dumps(index))
    return {"model__checkpoint": str(folder)}


def whole(tmp_path, pipeline):
    """The overrides of a row of the pipeline workload."""
    folder = saved(tmp_path, pipeline)["model__checkpoint"]
    return f"workload=pipeline parallel.ulysses=2 model.checkpoint={folder}"


def assert_read(parsed, expected):
    for ours, theirs in zip(expected, parsed, strict=True):
        assert "refused" not in theirs, theirs["refused"]
        assert {name: theirs[name] for name in ours} == ours


def test_xdit(tmp_path):
    rows = [
        ("model=flux parallel.ulysses=2 parallel.ring=3 compile=true parallel.vae=true", {}),
        ("model=flux parallel.data=2 workload.batch_size=2", {"workload__prompt": "a b"}),
        (
            "model=sd3 parallel.pipefusion=2 parallel.cfg=2",
            {"model__checkpoint": "stabilityai/stable-diffusion-3.5-large"},
        ),
        (
            "model=wan parallel.ring=4 workload.frames=9 launcher=slurm launcher.gpus_per_node=2",
            {"model__checkpoint": "Wan-AI/Wan2.1-T2V-14B-Diffusers"},
        ),
        (
            "model=pixart parallel.pipefusion=2 parallel.num_patches=4 parallel.warmup_steps=3",
            {},
        ),
    ]
    rows += [
        ("model=pixart parallel.ring=2", {"model__pipelines": ["PixArtSigmaPipeline"]}),
        (whole(tmp_path, "QwenImagePipeline"), {"model__checkpoint": "Qwen/Qwen-Image"}),
        (whole(tmp_path, "Flux2Pipeline"), {"model__checkpoint": "black-forest-labs/FLUX.2-dev"}),
    ]
    work = SAME | SIZE | {"prompt": [NASTY], "guidance_scale": 2.5}
    expected = [
        {
            "ranks": 6,
            "ulysses_degree": 2,
            "ring_degree": 3,
            "use_torch_compile": True,
            "use_parallel_vae": True,
        },
        {"ranks": 2, "data_parallel_degree": 2, "prompt": ["a b", "a b"]},
        {"ranks": 4, "pipefusion_parallel_degree": 2, "use_cfg_parallel": True},
        {"ranks": 4, "num_frames": 9, "flow_shift": 3.0, "negative_prompt": ""},
        {"ranks": 2, "num_pipeline_patch": 4, "warmup_steps": 3, "no_use_resolution_binning": True},
    ]
    expected += [{"ring_degree": 2}, {"negative_prompt": " "}, {"guidance_scale": 4.0}]
    turbo, klein = "Tongyi-MAI/Z-Image-Turbo", "black-forest-labs/FLUX.2-klein-9B"
    for overrides, config, read in [
        ("model=wan22 parallel.ulysses=2 workload.guidance_2=1.5", {}, {"guidance_scale_2": 1.5}),
        ("model=wan22_5b parallel.ring=2", {}, {"task": "t2v", "flow_shift": 5.0}),
        ("model=flux2_klein parallel.pipefusion=2", {}, {"pipefusion_parallel_degree": 2}),
        ("model=flux2_klein parallel.ring=2", {"model__checkpoint": klein}, {"model": klein}),
        ("model=z_image parallel.cfg=2 parallel.ulysses=2", {}, {"use_cfg_parallel": True, "ranks": 4}),
        ("model=z_image parallel.ring=2", {"model__checkpoint": turbo}, {"model": turbo}),
        ("model=hunyuan_video parallel.ulysses=2 workload.frames=9", {}, {"num_frames": 9}),
    ]:
        rows.append((overrides, config))
        expected.append(read)
    refused = [
        ("xdit --model Z-Image-Turbo --use_cfg_parallel", "does not support use_cfg_parallel"),
        ("xdit --model Wan2.2-TI2V --task t2v --use_cfg_parallel", "only for the i2v task"),
        ("xdit --model hunyuanvideo-community/HunyuanVideo", "not found in registry"),
        ("xdit --model FLUX.1-dev --tensor_parallel_degree 2", "does not support tensor_parallel_degree"),
        ("xdit --model Wan2.1-T2V --use_cfg_parallel", "does not support use_cfg_parallel"),
        ("xdit --model black-forest-labs/FLUX.1-schnell", "not found in registry"),
    ]
    assert_read(parse("xdit", "xfuser", rows, tmp_path, refused), [work | one for one in expected])


def test_sglang(tmp_path):
    flux, wan = saved(tmp_path, "FluxPipeline"), saved(tmp_path, "WanPipeline")
    rows = [
        ("model=flux parallel.ulysses=2 parallel.ring=2 parallel.tensor=3 compile=true", flux | PEFT),
        (
            "model=flux parallel.patch=2 parallel.sync_mode=full_sync dtype=float16",
            flux | {"model__transformer_from": "/a.safetensors"},
        ),
        (
            "model=sd3 parallel.cfg=2 parallel.data=2 workload.batch_size=2",
            saved(tmp_path, "StableDiffusion3Pipeline"),
        ),
        ("model=wan parallel.tensor=4 workload.frames=9 launcher=slurm launcher.gpus_per_node=2", wan),
    ]
    expected = [
        {
            "pipeline_config": "FluxPipelineConfig",
            "num_gpus": 12,
            "sp_degree": 4,
            "ring_degree": 2,
            "tp_size": 3,
        }
        | {
            "embedded_cfg_scale": 2.5,
            "enable_torch_compile": True,
            "lora_path": PEFT["model__lora"],
            "lora_scale": 0.5,
        },
        {
            "kv_gather_degree": 2,
            "dit_precision": "fp16",
            "transformer_weights_path": "/a.safetensors",
        },
        {
            "pipeline_config": "StableDiffusion3PipelineConfig",
            "cfg_parallel_degree": 2,
            "dp_size": 2,
            "sp_degree": 1,
        }
        | {"num_outputs_per_prompt": 2, "guidance_scale": 2.5},
        {
            "pipeline_config": "WanT2V480PConfig",
            "tp_size": 4,
            "enable_cfg_parallel": False,
            "nnodes": 2,
            "node_rank": 1,
        }
        | {"num_frames": 9, "negative_prompt": "", "flow_shift": 3.0},
    ]
    rows += [(whole(tmp_path, name), {}) for name in ("QwenImagePipeline", "Flux2Pipeline")]
    expected += [
        {"pipeline_config": "QwenImagePipelineConfig", "ulysses_degree": 2, "true_cfg_scale": 2.5},
        {"pipeline_config": "Flux2PipelineConfig", "embedded_cfg_scale": 4.0},
    ]
    rows += [("model=wan22 workload.guidance_2=1.5", wan), ("model=wan22_5b", wan)]
    expected += [
        {"pipeline_config": "Wan2_2_T2V_A14B_Config", "guidance_scale_2": 1.5},
        {"pipeline_config": "Wan2_2_TI2V_5B_Config"},
    ]
    hybrid = "--num-gpus 4 --kv-gather-degree 2 --ulysses-degree 2"
    refused = [(f"sglang generate --model-path {wan['model__checkpoint']} {hybrid}", "does not compose")]
    work = SAME | SIZE | {"prompt": [NASTY]}
    assert_read(parse("sglang", "sglang", rows, tmp_path, refused), [work | one for one in expected])


def test_vllm_omni(tmp_path):
    rows = [
        ("model=flux parallel.tensor=2 workload.batch_size=3 compile=true", PEFT),
        (
            "model=wan parallel.ulysses=2 parallel.ring=3 parallel.cfg=2 parallel.vae=true workload.frames=9",
            {},
        ),
        (
            "model=wan parallel.patch=2 parallel.sync_mode=full_sync dtype=float16 compile=false",
            {"workload__negative_prompt": "@x"},
        ),
    ]
    work = SAME | {"prompt": NASTY, "guidance_scale": 2.5}
    expected = [
        {"model": "black-forest-labs/FLUX.1-dev", "tensor_parallel_size": 2},
        work | {"size": "512x256", "n": 3, "lora": {"name": "lora", "path": "/loras/ink", "scale": 0.5}},
        {"ulysses_degree": 2, "ring_degree": 3, "cfg_parallel_size": 2, "vae_patch_parallel_size": 12},
        work | SIZE | {"num_frames": 9, "flow_shift": 3.0},
        {"allgather_degree": 2, "dtype": "float16", "enforce_eager": True},
        {"negative_prompt": "@x"},
    ]
    rows.append((whole(tmp_path, "QwenImagePipeline"), {}))
    expected += [{"ulysses_degree": 2}, {"true_cfg_scale": 2.5, "size": "512x256"}]
    rows.append(("model=wan22 parallel.tensor=2 workload.guidance_2=1.5", {}))
    expected += [{"tensor_parallel_size": 2}, {"guidance_scale_2": 1.5, "seconds_allowed": 86400}]
    refused = [("vllm serve a/b --omni --usp 2 --allgather-degree 2", "mutually exclusive")]
    assert_read(parse("vllm-omni", "vllm_omni", rows, tmp_path, refused), expected)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("parallel.tensor=2", {"tp_degree": 2}),
        ("parallel.ulysses=2 parallel.ring=4", {"mesh_shape": (4, 2), "ring_anything": False}),
        ("parallel.ring=3", {"mesh_shape": (3, 1), "ring_anything": True}),
        pytest.param(
            "parallel.tensor=3 parallel.ring=2 parallel.ulysses=4",
            {"tensor_parallel_config.tp_degree": 3, "context_parallel_config.mesh_shape": (2, 4)},
            marks=pytest.mark.skipif(diffusers.__version__.startswith("0.43"), reason="new in 0.44"),
        ),
    ],
)
def test_diffusers_builds_the_config(overrides, expected, tmp_path):
    text = export(*row(tmp_path, "model=flux", *overrides.split()), "diffusers").text
    names = {"diffusers": diffusers}
    exec(text.partition("init_process_group()\n")[2].partition("\npipe.")[0], names)
    assert {name: attrgetter(name)(names["config"]) for name in expected} == expected
