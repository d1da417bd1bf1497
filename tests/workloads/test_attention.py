import os

import pytest
import torch
import torch.nn.functional as F

from parallel.ring import zigzag
from tests.support import ONCE, plan, rel_error, run_grids
from workloads import seeded
from workloads.spec import BadInput

BATCH, HEADS, TOKENS, SIZE, SCALE = 3, 4, 27, 16, 0.4  # no degree divides the batch or the tokens
SHAPE = {"batch_size": BATCH, "heads": HEADS, "seq_len": TOKENS, "head_size": SIZE, "scale": SCALE}
COMMON = ONCE | {"workload": "attention"} | {f"workload.{key}": value for key, value in SHAPE.items()}
BACKWARD = {"workload.mode": "bwd", "workload.causal": [False, True]}
LAYOUTS = [{"ulysses": 4}, {"ring": 4}, {"ulysses": 2, "ring": 2}, {"ring": 2, "data": 2}]

KERNELS = """
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

def needs_transposed_v(q, k, v, is_causal, scale):
    assert q.is_contiguous() and v.mT.is_contiguous()
    return sdpa(q, k, v, is_causal=is_causal, scale=scale)

def forgets_the_mask(q, k, v, is_causal, scale):
    return sdpa(q, k, v, scale=scale)

def spoils_a_token(q, k, v, is_causal, scale):
    return sdpa(q, k, v, scale=scale).index_fill(2, torch.tensor([1]), torch.nan)
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    (folder / "my_kernels.py").write_text(KERNELS)
    causal = {"workload.mode": "bwd", "workload.causal": True}
    ring = {"parallel.ring": 4}
    grids = [
        *({f"parallel.{axis}": n for axis, n in layout.items()} | BACKWARD for layout in LAYOUTS),
        causal | ring | {"workload.backend": "math"},
        causal | ring | {"dtype": "bfloat16"},
        causal | ring | {"workload.seq_len": 5},  # three ranks have no late stretch
        {"parallel": ["ulysses", "ring"], "degree": 4, "workload.calls": 2},
        {"workload.backend": ["flash", "cudnn", "efficient", "missing_package.attend"]},
        {"workload.backend": ["auto", "flash"], "workload.v_transposed": True},
        {"workload.backend": "flex", "workload.causal": True},
        causal
        | {"workload.backend": "my_kernels:needs_transposed_v", "workload.v_transposed": True, "degree": 4},
        {"workload.backend": "my_kernels.forgets_the_mask", "workload.causal": True},
        # So wide that only every other token is saved.
        {
            "workload.backend": "my_kernels.spoils_a_token",
            "workload.seq_len": 127,
            "workload.head_size": 2730,
        },
    ]
    return run_grids(folder, grids, COMMON, env=os.environ | {"PYTHONPATH": str(folder)})


def row(sweep, ulysses=1, ring=1, data=1, dtype="float32", **keys):
    usual = {"backend": "auto", "mode": "fwd", "causal": False, "v_transposed": False}
    keys = usual | {"seq_len": TOKENS, "calls": 1} | keys
    where = {f"workload.{key}": value for key, value in keys.items()}
    return sweep.row(where, ulysses=ulysses, ring=ring, data=data, dtype=dtype)


def expected(causal, tokens=TOKENS):
    def drawn(name):
        samples = (f"0/{name}/{sample}" for sample in range(BATCH))
        return torch.stack([seeded.uniform(s, (HEADS, tokens, SIZE), torch.device("cpu")) for s in samples])

    qkv = [drawn(name).double().requires_grad_() for name in "qkv"]
    out = F.scaled_dot_product_attention(*qkv, is_causal=causal, scale=SCALE)
    tensors = out.detach(), *torch.autograd.grad(out, qkv, drawn("grad").double())
    return dict(zip(("output", "grad_q", "grad_k", "grad_v"), tensors, strict=True))


def assert_equals_sdpa(sweep, found, causal, tokens=TOKENS):
    assert found["status"] == "ok" and found["checked"], found["reason"]
    assert found["reference_rel_error"] < 1e-5
    saved = sweep.tensors(found)
    for name, tensor in expected(causal, tokens).items():
        if name == "output" or found["workload.mode"] == "bwd":
            assert rel_error(saved[name], tensor) < 1e-5, name


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", [{}, *LAYOUTS], ids=str)
def test_output_and_gradients_equal_sdpa(sweep, layout, causal):
    assert_equals_sdpa(sweep, row(sweep, mode="bwd", causal=causal, **layout), causal)


def test_causal_ring_with_the_math_backend_or_hardly_any_tokens(sweep):
    keys = {"mode": "bwd", "causal": True, "ring": 4}
    assert_equals_sdpa(sweep, row(sweep, backend="math", **keys), True)
    assert_equals_sdpa(sweep, row(sweep, seq_len=5, **keys), True, tokens=5)


def test_flex_attention(sweep):
    assert_equals_sdpa(sweep, row(sweep, backend="flex", causal=True), True)


def test_the_reference_shows_the_rounding_of_bfloat16(sweep):
    found = row(sweep, mode="bwd", causal=True, ring=4, dtype="bfloat16")
    assert found["status"] == "ok"
    assert 1e-3 < found["reference_rel_error"] < 1e-2 and found["reference_max_error"] > 1e-3


def test_zigzag_gives_every_rank_the_same_causal_work():
    keys_seen = [sum(token + 1 for part in parts for token in part) for parts in zigzag(64, 4)]
    assert keys_seen == [64 * 65 // 2 // 4] * 4


def test_tflops_and_bytes(sweep):
    flops = 4 * BATCH * HEADS * TOKENS**2 * SIZE
    twice, masked = row(sweep, ring=4, calls=2), row(sweep, mode="bwd", causal=True)
    assert twice["tflops"] * 1e12 * twice["latency_s"] == pytest.approx(2 * flops)
    assert masked["tflops"] * 1e12 * masked["latency_s"] == pytest.approx(flops * 3.5 / 2)
    # The ranks hold 7, 7, 7 and 6 tokens. The busiest passes on three blocks of 7 keys and values.
    assert twice["sent_bytes"] == 2 * 21 * 2 * BATCH * HEADS * SIZE * 4


@pytest.mark.parametrize("backend", ["cudnn", "efficient", "missing_package.attend"])
def test_an_unavailable_backend_is_skipped(sweep, backend):
    found = row(sweep, backend=backend)
    assert found["status"] == "skipped" and backend in found["reason"]


def test_a_backend_that_refuses_transposed_v_is_not_swapped(sweep):
    assert row(sweep, backend="flash")["attention_backend"] == "flash"
    refused = row(sweep, backend="flash", v_transposed=True)
    assert refused["status"] == "skipped" and "stride" in refused["reason"]
    automatic = row(sweep, v_transposed=True)
    assert automatic["attention_backend"] == "math"
    assert_equals_sdpa(sweep, automatic, False)


def test_a_function_of_the_users_own(sweep):
    keys = {"backend": "my_kernels.needs_transposed_v", "v_transposed": True, "mode": "bwd", "causal": True}
    assert_equals_sdpa(sweep, row(sweep, ulysses=4, **keys), True)


def test_a_wrong_kernel_is_caught_on_one_rank(sweep):
    found = row(sweep, backend="my_kernels.forgets_the_mask", causal=True)
    assert found["status"] == "wrong" and "float32 reference" in found["reason"]


def test_a_nan_is_caught_in_a_token_that_is_not_saved(sweep):
    found = row(sweep, backend="my_kernels.spoils_a_token", seq_len=127)
    assert found["status"] == "wrong" and "returned NaN" in found["reason"]


def test_ring_is_skipped_for_a_function_without_a_log_sum_exp():
    (point,) = plan("workload=attention", "workload.backend=mine.attend", "parallel=ring", "degree=2").points
    assert "log-sum-exp" in point.skipped


@pytest.mark.parametrize("line", ["backend=Flash", "mode=both", "seq_len=0", "scale=0", "scale=nan"])
def test_bad_keys_are_named(line):
    with pytest.raises(BadInput, match=f"workload.{line.partition('=')[0]}"):
        plan("workload=attention", f"workload.{line}")
