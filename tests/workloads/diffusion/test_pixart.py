"""PixArt-alpha against diffusers' own pipeline, on a pipeline that is built and saved here."""

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DPMSolverMultistepScheduler,
    HeunDiscreteScheduler,
    PixArtAlphaPipeline,
    PixArtTransformer2DModel,
)
from transformers import T5Config, T5EncoderModel, T5Tokenizer

from results.store.folder import SweepFolder
from tests import reference
from tests.support import ONCE, long, rel_error, run_grids

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
# With the end token: 1, 7 and 8 tokens.
PROMPTS = ["", " ".join(WORDS[:6]), " ".join(WORDS)]
BROKEN = "tests.workloads.fakes.BrokenExchange"
HEUN = {"model.scheduler._class_name": "HeunDiscreteScheduler"}
STRATEGIES = ["ulysses", "ring", "tensor", "patch", "pipefusion", "cfg"]


def save_pipeline(folder, **scheduler):
    torch.manual_seed(0)
    vocabulary = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS)]]
    # A sample size of 128 turns on the size conditioning and position interpolation of the real model.
    net = PixArtTransformer2DModel(
        num_attention_heads=8,
        attention_head_dim=6,
        num_layers=2,
        cross_attention_dim=48,
        caption_channels=16,
        sample_size=128,
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    PixArtAlphaPipeline(
        T5Tokenizer(vocab=vocabulary, extra_ids=0),
        T5EncoderModel(T5Config(vocab_size=16, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)),
        AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=2),
        reference.randomise(net),
        DPMSolverMultistepScheduler(**scheduler),
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    return {
        "plain": save_pipeline(folder / "plain"),
        "noisy": save_pipeline(folder / "noisy", algorithm_type="sde-dpmsolver++"),
    }


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, saved, long_run):
    dtypes = ["float32", "bfloat16"] if long_run else ["float32"]
    grids = [
        {"degree": [1, 2, 4, 8] if long_run else [1, 2]},
        {"degree": [2, 4] if long_run else 2, "parallel": ["ulysses", "ring"], "workload.prompt": PROMPTS},
        {"workload.width": 48, "workload.batch_size": 2, "workload.guidance": [1, 3], "seed": 7},
        {"degree": 2, "parallel": STRATEGIES, "workload.target": BROKEN, "dtype": dtypes},
        {"degree": 2, "parallel": ["ring", "tensor"], "dtype": ["bfloat16", "float16"]},
        # Predicting noise, these weights would move the latent too little for a stale step to show.
        {**HEUN, "+model.scheduler.prediction_type": "v_prediction", "parallel.warmup_steps": 4}
        | {"degree": 2, "parallel": ["patch", "pipefusion"]},
        {"model.checkpoint": saved["noisy"], "workload.batch_size": 2, "degree": 2}
        | {"parallel": ["ulysses", "cfg", "data", "pipefusion"], "warmup_runs": 1},
    ]
    common = {"model.checkpoint": saved["plain"], "workload.prompt": PROMPTS[1], "workload.height": 80}
    return run_grids(tmp_path_factory.mktemp("pixart"), grids, ONCE | common | {"workload.steps": 4})


def sound(sweep):
    return sweep.table[sweep.table["workload.target"] != BROKEN]


def test_one_rank_equals_the_pipeline(sweep):
    baselines = [p for p in SweepFolder(sweep.path).plan.points if p.n_gpus == 1]
    baselines = [point for point in baselines if point.config["dtype"] == "float32"]
    assert len(baselines) == 8
    for point in baselines:
        pipeline = PixArtAlphaPipeline.from_pretrained(point.config["model"]["checkpoint"])
        if HEUN.items() <= point.labels.items():
            own = pipeline.scheduler.config
            pipeline.scheduler = HeunDiscreteScheduler.from_config(own, prediction_type="v_prediction")
        expected = reference.call(pipeline, point.config, prompt=point.config["workload"]["prompt"])
        row = sweep.row(point=point.id)
        assert rel_error(sweep.tensors(row)["output"], expected) < 1e-4, point.config["workload"]
        assert row["weights"] == point.config["model"]["checkpoint"]


def test_the_prompts_have_1_7_and_8_tokens(saved):
    tokenizer = T5Tokenizer.from_pretrained(saved["plain"], subfolder="tokenizer")
    assert [len(tokenizer(prompt).input_ids) for prompt in PROMPTS] == [1, 7, 8]


@pytest.mark.parametrize(("most_ranks", "count"), [(2, 8), long(8, 15)])
def test_25_tokens_over_several_ranks_equal_one_rank(sweep, saved, most_ranks, count):
    rows = sound(sweep).query(f"dtype == 'float32' and 1 < n_gpus <= {most_ranks}")
    rows = rows[rows["weights"] == saved["plain"]]
    assert len(rows) == count
    assert set(rows["status"]) == {"ok"}
    assert (rows["rel_error"] < 1e-4).all()


@pytest.mark.parametrize("dtype", ["float32", long("bfloat16")])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_broken_exchange_is_wrong(sweep, strategy, dtype):
    row = sweep.row({"workload.target": BROKEN}, parallel=strategy, dtype=dtype)
    assert row["status"] == "wrong"
    baseline = sweep.tensors(sweep.row(point=row["baseline"]))
    assert rel_error(sweep.tensors(row)["first_step"], baseline["first_step"]) > 0.1
    assert sweep.process.returncode == 1


def test_rounding_alone_is_not_wrong(sweep):
    rows = sound(sweep).query("dtype != 'float32' and n_gpus > 1")
    assert list(rows["status"]) == ["ok"] * 4
    assert (rows["rel_error"] > 1e-5).all()


def test_a_warm_up_of_every_step_covers_a_second_order_schedulers_timesteps(sweep):
    rows = sweep.rows(HEUN, n_gpus=2, exact=True)
    assert list(rows["status"]) == ["ok"] * 2


def test_a_sampler_that_draws_noise_is_replayed_or_skipped(sweep, saved):
    rows = sweep.rows(weights=saved["noisy"], n_gpus=2).set_index("parallel")
    assert rows["status"].to_dict() == {
        "ulysses": "ok",
        "cfg": "ok",
        "data": "skipped",
        "pipefusion": "skipped",
    }
    assert (rows.loc[["ulysses", "cfg"], "rel_error"] < 1e-4).all()
    assert "draws noise" in rows.loc["data", "reason"]
