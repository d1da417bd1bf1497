import os

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.support import plan, rel_error, run_grids
from workloads.audio_train.data import Batches
from workloads.audio_train.model import AudioDiT
from workloads.spec import BadInput

CPU = torch.device("cpu")
# No degree divides the 5 samples or the 3 × 5 tokens.
SHAPE = {"size": "mini", "batch_size": 5, "y_res": 24, "x_res": 40, "patch_size": 8, "width": 16, "heads": 4}
KEYS = {f"workload.{key}": value for key, value in SHAPE.items()} | {"workload.learning_rate": 0.01}
COMMON = {"workload": "audio_train", "device": "cpu", "warmup_runs": 1, "repeats": 3} | KEYS
LAYOUTS = [
    {"data": 4},
    {"fsdp": 4},
    {"ulysses": 4},
    {"data": 2, "fsdp": 2},
    {"data": 2, "ulysses": 2},
    {"fsdp": 2, "ulysses": 2},
]

TWIN = """
from workloads.audio_train.workload import AudioTrain

class NoExchange(AudioTrain):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        for block in self.model.blocks:
            block.attend = self.kernel
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio_train")
    (folder / "twin.py").write_text(TWIN)
    grids = [
        {"workload.x_res": 2**42},
        *({f"parallel.{axis}": n for axis, n in layout.items()} for layout in LAYOUTS),
        {"parallel.fsdp": 2, "parallel.ulysses": 2, "dtype": "bfloat16"},
        {"parallel.ulysses": 2, "workload.target": "twin.NoExchange"},
    ]
    return run_grids(folder, grids, COMMON, f"max_side={2**42}", env=os.environ | {"PYTHONPATH": str(folder)})


def keys(*overrides):
    return plan("workload=audio_train", *overrides).points[0].config["workload"]


def row(sweep, dtype="float32", target="workloads.audio_train.workload.AudioTrain", x_res=40, **layout):
    where = {"workload.target": target, "workload.x_res": x_res}
    return sweep.row(where, dtype=dtype, **{"data": 1, "fsdp": 1, "ulysses": 1} | layout)


def attend(*qkv):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


@pytest.fixture(scope="module")
def plain_loop():
    small = keys(*(f"{key}={value}" for key, value in KEYS.items()))
    torch.manual_seed(0)
    model, batches = AudioDiT(small, attend, range(15), CPU), Batches(small, 0, range(5), CPU)
    optimizer, losses, gradients = torch.optim.AdamW(model.parameters(), 0.01), [], []
    for _ in range(4):
        data, noise, t, text, pooled = next(batches)
        mix = t.view(-1, 1, 1, 1)
        patches = model((1 - mix) * noise + mix * data, t, text, pooled)
        loss = F.mse_loss(F.fold(patches.mT, (24, 40), 8, stride=8), data - noise)
        optimizer.zero_grad()
        loss.backward()
        gradients.append([parameter.grad.flatten() for parameter in model.parameters()])
        losses.append(loss.detach())
        optimizer.step()
    return torch.stack(losses), gradients[0]


@pytest.mark.parametrize("layout", [{}, *LAYOUTS], ids=str)
def test_losses_and_every_gradient_equal_a_plain_loop(sweep, plain_loop, layout):
    found, (losses, gradients) = row(sweep, **layout), plain_loop
    assert found["status"] == "ok" and found["checked"], found["reason"]
    saved = sweep.tensors(found)
    assert rel_error(saved["losses"], losses) < 1e-5
    for ours, theirs in zip(saved["output"].split([len(g) for g in gradients]), gradients, strict=True):
        assert rel_error(ours, theirs) < 1e-4


def test_ulysses_without_its_exchange_is_wrong(sweep):
    assert row(sweep, target="twin.NoExchange", ulysses=2)["status"] == "wrong"


def test_bfloat16_autocast(sweep):
    found = row(sweep, "bfloat16", fsdp=2, ulysses=2)
    assert found["status"] == "ok", found["reason"]
    assert 1e-4 < rel_error(sweep.tensors(found)["output"], sweep.tensors(row(sweep))["output"]) < 2e-2


def test_a_point_out_of_memory_does_not_stop_the_rest(sweep):
    assert row(sweep, x_res=2**42)["status"] == "oom"
    assert row(sweep)["status"] == "ok"


def test_bytes_of_ddp_and_fsdp(sweep, plain_loop):
    weights = 4 * sum(map(len, plain_loop[1]))
    assert row(sweep)["sent_bytes"] == 0
    assert row(sweep, data=4)["sent_bytes"] == 2 * weights * 3 // 4
    # Blocks are gathered for forward and again for backward; the layers outside them, once.
    outside = 4 * sum(map(len, plain_loop[1][:8] + plain_loop[1][-4:]))
    assert row(sweep, fsdp=4)["sent_bytes"] == (3 * weights - outside) * 3 // 4
    assert row(sweep, fsdp=4)["weight_bytes"] == weights // 4


def test_throughput_counts_the_global_batch_once(sweep, plain_loop):
    found = row(sweep, data=2, ulysses=2)
    assert found["steps_per_s"] == pytest.approx(1 / found["latency_s"])
    assert found["samples_per_s"] == pytest.approx(5 / found["latency_s"])
    assert found["total_hours"] == pytest.approx(90_000 * found["latency_s"] / 3600)
    assert (found["parameters"], found["token_grid"]) == (sum(map(len, plain_loop[1])), "3x5")


def test_flops_at_full_size_match_torchs_count():
    meta = torch.device("meta")
    with meta, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model = AudioDiT(keys(), attend, range(384), meta)
        model(torch.empty(1, 1, 256, 384), torch.empty(1), torch.empty(1, 32, 768), torch.empty(1, 512))
    assert model.flops() == pytest.approx(counter.get_total_flops(), rel=0.005)


def test_the_experiment_sweeps_the_batch_with_the_usual_settings():
    configs = [point.config for point in plan("experiment=audio_train_batch").points]
    assert [config["workload"]["batch_size"] for config in configs] == [64, 128, 256]
    usual = {(c["dtype"], c["workload"]["tf32"], c["warmup_runs"], c["repeats"]) for c in configs}
    assert usual == {("bfloat16", True, 10, 40)}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("parallel.ring=2", "no ring axis"),
        ("degree=8", "divide the heads"),
        ("dtype=float16", "loss scaling"),
    ],
)
def test_what_cannot_run_is_skipped(line, reason):
    assert reason in plan("workload=audio_train", line).points[0].skipped


@pytest.mark.parametrize("line", ["size=huge", "y_res=250", "width=100", "batch_size=0"])
def test_bad_keys_are_named(line):
    with pytest.raises(BadInput, match=f"workload.{line}"):
        keys(f"workload.{line}")
