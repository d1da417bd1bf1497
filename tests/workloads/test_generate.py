import shutil

import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from parallel.comm import Group, Traffic
from tests.support import ONCE, plan, rel_error, run_grids
from tests.workloads.diffusion.models.local import rank_of
from workloads.generate import checkpoint, model
from workloads.generate.decoder import Decoder, Sampler
from workloads.generate.workload import Generate
from workloads.spec import BadInput

pytestmark = pytest.mark.download

GPT2 = "openai-community/gpt2"
PROMPT = "Zoë's café, at 5 o'clock:"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GPT2)


def save_tiny(folder, tokenizer, shard="1GB", **config):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": 32}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **config)).eval()
    for parameter in net.parameters():  # biases start at zero, and would hide one that is added twice
        parameter.data += torch.randn_like(parameter) * 0.3
    net.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return net


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    return str(folder), save_tiny(folder, tokenizer)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, tiny):
    sampled = {"workload.checkpoint": tiny[0], "workload.batch_size": 3, "workload.max_tokens": 17}
    grids = [
        {"workload.temperature": 0, "workload.max_tokens": 8, "parallel.tensor": 2},
        sampled | {"parallel.tensor": 2, "parallel.data": 2, "warmup_runs": 1, "repeats": 3},
    ]
    common = ONCE | {"workload": "generate", "workload.prompt": PROMPT}
    return run_grids(tmp_path_factory.mktemp("generate"), grids, common)


def greedy(net, ids, tokens):
    return net.generate(ids, do_sample=False, max_new_tokens=tokens, pad_token_id=0)[:, ids.shape[1] :]


def test_real_gpt2_writes_what_transformers_writes(sweep, tokenizer):
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    theirs = greedy(transformers.GPT2LMHeadModel.from_pretrained(GPT2), ids, 8)
    texts = pd.read_csv(sweep.path / "texts.csv").set_index("point")["text"]
    for degree in (1, 2):
        row = sweep.row(weights=GPT2, tensor=degree)
        assert row["status"] == "ok" and row["checked"], row["reason"]
        assert torch.equal(sweep.tensors(row)["output"], theirs)
        assert texts[row["point"]] == PROMPT + tokenizer.decode(theirs[0])


def test_the_checked_logits_are_transformers_on_the_fed_tokens(sweep, tiny, tokenizer):
    saved = sweep.tensors(sweep.row(tensor=2, data=2))
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.expand(3, -1)
    with torch.no_grad():
        logits = tiny[1](torch.cat([prompt, saved["fed"]], dim=1)).logits[:, prompt.shape[1] - 1 :]
    assert rel_error(saved["logits"], logits[:, [0, 1, 7, 15]]) < 1e-5


def test_samples_differ_from_each_other_and_not_between_layouts(sweep, tiny):
    one, split = (sweep.tensors(sweep.row(weights=tiny[0], n_gpus=n))["output"] for n in (1, 4))
    assert torch.equal(one, split)
    assert len({tuple(ids) for ids in one.tolist()}) == 3


def test_columns(sweep):
    row = sweep.row(tensor=2, data=2)
    ranks = pd.read_csv(sweep.path / "ranks.csv")
    latencies = ranks[ranks["point"] == row["point"]].groupby("repeat")["latency_s"].max()
    assert row["new_tokens"] == 3 * 17
    assert row["tokens_per_s"] == pytest.approx((3 * 17 / latencies).mean())
    assert row["best_tokens_per_s"] == pytest.approx(3 * 17 / latencies.min())
    assert 0 < row["first_token_s"] < row["latency_s"]
    # Each token but the last is read once: by 2 layers, for 2 samples, 16 wide, in 4 bytes.
    activations = (row["prompt_tokens"] + 16) * 2 * 2 * 16 * 4
    assert row["kv_cache_bytes"] == activations  # keys and values, of half the heads
    assert row["sent_bytes"] == 2 * activations  # two all-reduces a layer


def test_other_gpt2_configs_in_shards_up_to_the_last_position(tmp_path, tokenizer):
    options = {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 24}
    net = save_tiny(tmp_path, tokenizer, shard="1MB", activation_function="gelu", **options)
    assert len(checkpoint.weight_files(tmp_path)) > 1
    prompt = checkpoint.prompt_ids(tmp_path, "")
    ours = model.load(tmp_path, Group(Traffic()), CPU, torch.float32)
    decoder = Decoder(ours, prompt, torch.zeros(1, 31), Sampler(0, 0, 1))
    for index in range(31):
        decoder.step(index)
        logits = decoder.step(index)  # twice, as under capture
    assert torch.equal(decoder.new_tokens, greedy(net, torch.tensor([[50256]]), 31))
    assert rel_error(logits, net(decoder.tokens[:, :-1]).logits[:, -1].detach()) < 1e-5


def test_a_step_never_reads_a_value_on_the_host():
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    with torch.device("meta"):
        net = model.GPT2(checkpoint.read_config(checkpoint.folder(*checkpoint.resolve(GPT2, None))))
        decoder = Decoder(net.requires_grad_(False), [1, 2], torch.empty(2, 5), Sampler(0.8, 50, 0.9))
    assert [decoder.step(index).shape for index in (0, 1)] == [(2, 50257)] * 2


@pytest.mark.parametrize(
    "options", [(0.3, 20, 0.8), (1.0, 100, 0.95), (0.8, 0, 0.5), (2.0, 5, 1.0), (1, 0, 1e-9)]
)
def test_sampling_has_transformers_distribution(options):
    temperature, top_k, top_p = options
    logits = theirs = torch.randn(1, 60, generator=torch.Generator().manual_seed(0)) * 2
    for warper in (
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 60),
        transformers.TopPLogitsWarper(top_p),
    ):
        theirs = warper(None, theirs)
    draws = 2000
    ids = Sampler(*options)(logits.expand(draws, -1), torch.arange(draws)[:, None] / draws)
    shares = torch.bincount(ids[:, 0], minlength=60) / draws
    torch.testing.assert_close(shares, theirs.softmax(-1)[0], atol=1.5 / draws, rtol=0)


def test_a_length_past_the_context_is_refused(tiny):
    lines = "workload=generate", f"workload.checkpoint={tiny[0]}", "workload.prompt=one"
    fits, too_long = plan(*lines, "workload.max_tokens=31,32").points
    assert not fits.skipped and "context of 32" in too_long.skipped


def test_a_stored_tensor_that_is_not_read_is_named(tiny, tmp_path, capsys):
    file = shutil.copytree(tiny[0], tmp_path / "classifier") / "model.safetensors"
    save_file(load_file(file, backend="pread") | {"score.weight": torch.ones(2, 2)}, file)
    checkpoint.fetch(str(file.parent), None)
    assert capsys.readouterr().err.endswith("stored tensors: score.weight\n")

    file = shutil.copytree(tiny[0], tmp_path / "scaled") / "model.safetensors"
    scale = {"transformer.h.0.mlp.c_fc.weight_scale": torch.ones(())}
    save_file(load_file(file, backend="pread") | scale, file)
    with pytest.raises(BadInput, match="weight_scale, which GPT-2 does not read"):
        checkpoint.fetch(str(file.parent), None)


def test_the_sampling_presets_run_from_conservative_to_creative():
    logits, draws = torch.randn(1, 500, generator=torch.Generator().manual_seed(0)) * 2, 2000

    def variety(keys):
        sampler = Sampler(keys["temperature"], keys["top_k"], keys["top_p"])
        return len(sampler(logits.expand(draws, -1), torch.arange(draws)[:, None] / draws).unique())

    first, second, third, _ = (
        variety(p.config["workload"]) for p in plan("experiment=generate_sampling").points
    )
    assert first < second < third


def test_every_length_of_the_memory_experiment_fits_gpt2s_context():
    assert [point.skipped for point in plan("experiment=generate_memory").points if point.skipped] == []


def test_a_broken_compiled_step_differs_from_the_plain_path(tiny, monkeypatch):
    monkeypatch.setattr(
        "workloads.generate.decoder.compiled", lambda block: lambda x, *rest: block(x / 2, *rest)
    )
    lines = "workload=generate", f"workload.checkpoint={tiny[0]}", "workload.max_tokens=9", "compile=true"
    config = plan(*lines).points[0].config
    workload = Generate(config, rank_of(config))
    plain = workload.plain_outputs()["logits"]
    workload.run()
    errors = [rel_error(workload.outputs()["logits"][:, step], plain[:, step]) for step in range(3)]
    assert errors[0] == 0 and min(errors[1:]) > 1e-2  # the prompt is read by uncompiled blocks
