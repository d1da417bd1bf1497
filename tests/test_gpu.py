"""The default GPU path from end to end: compiled, graphed and over NCCL.

With several GPUs, layouts get one a rank, and the last test prints their scaling and the forecast's error.
With one, two ranks share it, which checks everything but speed.
"""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardsweep
from results.store.folder import SweepFolder
from tests import reference
from tests.support import launcher, rel_error, run_grids
from tests.workloads.deploy.built import fresh, generate
from workloads.diffusion.encoders import encoders_of, keep_off_gpu
from workloads.offloading.host import HostMemory

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
DEGREES = [degree for degree in (2, 4, 8) if degree <= max(GPUS, 2)]
# At their full width, and cut to a few blocks.
PIXART = {"model": "pixart", "model.transformer.num_layers": 8, "workload.height": 1024 if GPUS > 1 else 512}
FLUX = {"model": "flux", "model.transformer.num_layers": 1, "model.transformer.num_single_layers": 2}
COMMON = {"device": "cuda", "workload.steps": 4}
LAYOUTS = [
    PIXART | {"parallel": "ulysses", "degree": DEGREES},
    PIXART | {"parallel": ["ring", "tensor", "patch", "pipefusion"], "degree": DEGREES[-1]},
    PIXART | {"parallel": "ulysses", "parallel.cfg": 2, "degree": DEGREES[-1] // 2},
]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return run_grids(tmp_path_factory.mktemp("layouts"), LAYOUTS, COMMON, timeout=3600)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    broken = PIXART | {"workload.target": "tests.workloads.fakes.BrokenFusion"}
    grids = [FLUX | {"workload.height": 512, "degree": 2}, broken]
    return run_grids(tmp_path_factory.mktemp("others"), grids, COMMON, timeout=3600)


def ran(tmp_path, *grids):
    """Its rows, which must all be right, compiled and graphed."""
    rows = run_grids(tmp_path, list(grids), COMMON, timeout=3600).table
    print(rows.filter(regex="^point|error$|blocks_run").to_string())
    assert list(rows["status"]) == ["ok"] * len(rows), list(rows["reason"])
    assert rows["checked"].all() and rows["compiled"].all() and rows["graphed"].all()
    return rows


def assert_tuned_and_right(rows):
    assert list(rows["status"]) == ["ok"] * len(rows), list(rows["reason"])
    assert rows["checked"].all() and rows["compiled"].all() and rows["graphed"].all()
    assert 0 < rows["plain_rel_error"].iloc[0] < 3e-2


def test_every_strategy_is_compiled_graphed_and_right(sweep):
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    assert len(sweep.table) == len(DEGREES) + 6
    assert_tuned_and_right(sweep.table)


def test_one_rank_gives_what_diffusers_pipeline_does(sweep):
    config = SweepFolder(sweep.path).plan.points[0].config
    expected = reference.simulate(config, "cuda", torch.bfloat16)
    assert rel_error(sweep.tensors(sweep.row(n_gpus=1))["output"], expected.cpu()) < 5e-2


def test_rows_say_where_they_ran(sweep):
    for _, row in sweep.table.iterrows():
        assert len(set(row["bus_ids"].split())) == min(row["n_gpus"], GPUS)
        assert row["device_memory_bytes"] > row["peak_memory_bytes"]
    split = sweep.table.query("n_gpus > 1")
    assert split["transport"].notna().all()
    assert list(split["shared"]) == [GPUS == 1] * len(split)
    assert GPUS > 1 or set(split["transport"]) == {"NET/Socket"}


def test_joint_text_is_compiled_graphed_and_right(others):
    assert_tuned_and_right(others.rows(model="flux"))


@pytest.mark.parametrize(
    "split",
    [
        {"parallel": ["ulysses", "ring"], "parallel.fsdp": True},
        {"parallel": "tensor"},
        {"parallel": ["patch", "pipefusion"]},
    ],
    ids=["sequence", "tensor", "stale"],
)
def test_fp8(tmp_path, split):
    rows = ran(tmp_path, FLUX | {"workload.height": 512, "quantize": "fp8", "degree": 2} | split)
    reference, baseline = rows.query("n_gpus == 1").to_dict("records")
    assert baseline["weight_bytes"] < 0.6 * reference["weight_bytes"]
    assert baseline["fp8_emulated"] == (torch.cuda.get_device_capability() < (8, 9))


SPARSE = {"sparsity": "blocks", "sparsity.warmup_steps": 2}


def test_fp8_attention_is_sent_round_a_ring(tmp_path):
    grid = FLUX | {"workload.height": 512, "quantize": "fp8_attention", "parallel": "ring", "degree": 2}
    assert len(ran(tmp_path, grid)) == 3


@pytest.mark.parametrize("more", [{}, {"quantize": "fp8_attention"}], ids=["bfloat16", "fp8"])
def test_sparse_video_runs_and_is_forecast(tmp_path, more):
    wan = {"model": "wan", "model.transformer.num_layers": 2, "workload.height": 320, "workload.frames": 17}
    grid = wan | SPARSE | more
    rows = ran(tmp_path / "real", grid | {"degree": 2})
    assert rows["attention_kept"][1:].between(0.6, 0.7).all()
    forecast = run_grids(
        tmp_path, [grid | {"degree": 2}], COMMON, "launcher=forecast", "launcher.link=nvlink"
    )
    assert list(forecast.table["forecast_sent_bytes"]) == list(rows["sent_bytes"])


def test_caches_keep_their_graphs(tmp_path):
    caches = {"cache": ["taylor", "first_block"], "cache.threshold": 0.5, "workload.steps": 10}
    rows = ran(tmp_path, PIXART | caches | {"degree": 2})
    assert (rows.query("lossy_methods == 'cache'")["blocks_run"] < 1).sum() == 4


def test_blocks_replay_from_a_graph_where_the_scheduler_cannot(tmp_path):
    wan = {"model": "wan22", "model.transformer.num_layers": 2, "workload.height": 256, "workload.frames": 5}
    graphed = ran(tmp_path / "graphed", wan | {"degree": 2})
    plain = run_grids(tmp_path / "plain", [wan | {"cuda_graph": False}], COMMON, timeout=3600)
    ours = load_file(tmp_path / "graphed/sweep" / graphed["output"][0])
    assert rel_error(ours["output"], plain.tensors(plain.row())["output"]) < 3e-2


def test_a_broken_fused_kernel_is_wrong_on_one_rank(others):
    row = others.row(model="pixart")
    assert row["status"] == "wrong" and "differs from the plain path's" in row["reason"]


def test_a_forecast_has_the_bytes_and_memory_of_the_real_sweep(sweep, tmp_path):
    link = [] if GPUS > 1 else ["launcher.link=nvlink"]  # one GPU has no link to measure
    forecast = run_grids(tmp_path, LAYOUTS, COMMON, "launcher=forecast", *link, timeout=3600)
    compared = launcher("compare", forecast.path, sweep.path)
    print(f"\n{launcher('status', sweep.path).stdout}\n{compared.stdout}{compared.stderr}")

    assert compared.returncode == 0, forecast.process.stdout + forecast.process.stderr
    assert list(forecast.table["forecast_sent_bytes"]) == list(sweep.table["sent_bytes"])
    peaks = list(sweep.table["peak_memory_bytes"])
    assert list(forecast.table["forecast_peak_memory_bytes"]) == pytest.approx(peaks, rel=0.05)
    overhead = forecast.table["forecast_overhead_bytes"]
    assert (forecast.table["forecast_headroom_bytes"] == overhead + 2**30).all()
    assert overhead[0] < overhead[1:].min()  # one rank opens no communicator


def test_offload_changes_no_bit_and_frees_the_gpu(tmp_path):
    video = {"model": "wan22", "model.transformer.num_layers": 6, "workload.frames": 5, "compile": False}
    video |= {"workload.height": 256, "workload.width": 256, "repeats": 2}
    sweep = run_grids(
        tmp_path, [video | {"offload": [0, 0.5, 1]}, video | {"offload": 1, "degree": 2}], COMMON
    )
    rows = sweep.table
    print(rows.filter(regex="^point|offload|latency_s|memory_bytes|setup").to_string())
    assert list(rows["status"]) == ["ok"] * 4, list(rows["reason"])
    alone = rows[rows["n_gpus"] == 1]
    outputs = [sweep.tensors(row)["output"] for _, row in alone.iterrows()]
    assert outputs[0].equal(outputs[1]) and outputs[0].equal(outputs[2])
    # Two transformers of six blocks; then three blocks of one, and two in passing; then only those two.
    block = 0.7028e9
    peaks = list(alone["peak_memory_bytes"])
    assert [(peaks[0] - peak) / block for peak in peaks[1:]] == pytest.approx([7, 10], abs=0.5)


def test_offload_is_compiled_in_fp8_and_forecast(tmp_path):
    grid = [FLUX | {"workload.height": 512, "quantize": "fp8", "offload": 0.5}]
    row = run_grids(tmp_path / "real", grid, COMMON, "baseline=false").row()
    assert (row["status"], row["compiled"], row["graphed"]) == ("ok", True, False), row["reason"]
    forecast = run_grids(tmp_path / "forecast", grid, COMMON, "baseline=false", "launcher=forecast").row()
    print(f"{row['latency_s']:.4f} s measured, {forecast['forecast_latency_s']:.4f} s forecast")
    assert forecast["forecast_peak_memory_bytes"] == pytest.approx(row["peak_memory_bytes"], rel=0.05)


@pytest.mark.parametrize("moved_first", [False, True])
@pytest.mark.parametrize("model", ["flux", "wan22"])
def test_an_offloaded_pipeline_keeps_its_encoders_off_the_gpu(model, moved_first):
    def built():
        return fresh(model, "vae", "text_encoder", "text_encoder_2")

    expected = generate(built().to("cuda"), num_inference_steps=4)
    pipe = shardsweep.parallelize(built().to("cuda" if moved_first else "cpu"), offload=0.5)
    pipe = pipe if moved_first else pipe.to("cuda")
    for _ in range(2):
        assert rel_error(generate(pipe, num_inference_steps=4), expected) < 1e-3
        assert all(weight.is_cpu for encoder in encoders_of(pipe) for weight in encoder.parameters())


def test_a_rank_that_fuses_its_encoders_lora_leaves_the_other_ranks_weights():
    memory = HostMemory(lambda offer: [offer, offer], None, 0)
    pipes = [fresh("flux", "text_encoder") for _ in range(2)]
    for pipe, of_rank in zip(pipes, (memory, copy.copy(memory)), strict=True):
        torch.manual_seed(0)
        pipe.text_encoder.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        keep_off_gpu(pipe, of_rank)
        pipe.text_encoder.to("cuda")
    fused, other = (next(x for x in pipe.text_encoder.modules() if hasattr(x, "merge")) for pipe in pipes)
    before = other.weight.clone()
    fused.merge()
    assert other.weight.equal(before) and not fused.weight.equal(before)


def test_the_whole_pipelines_memory_counts_the_encoders_unless_they_are_offloaded(tmp_path):
    pipe = fresh("wan")
    sizes = {"d_model": 32, "d_kv": 64, "num_heads": 64, "d_ff": 2**17, "num_layers": 8, "vocab_size": 16}
    pipe.text_encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval()
    pipe.save_pretrained(tmp_path / "pipeline")
    grid = {
        "model": "wan",
        "model.checkpoint": str(tmp_path / "pipeline"),
        "dtype": "float32",
        "offload": [0, 1],
    }
    grid |= {"workload.height": 32, "workload.width": 32, "workload.frames": 5, "workload.text_tokens": 7}
    rows = run_grids(tmp_path, [grid], COMMON).table
    assert list(rows["status"]) == ["ok", "ok"], list(rows["reason"])
    assert rows["reference_error"].iloc[1] < 1e-5
    encoder = sum(weight.nbytes for weight in pipe.text_encoder.parameters())
    together, offloaded = rows["end_to_end_memory_bytes"] - rows["device_memory_bytes"]
    assert together > encoder > 4 * offloaded
