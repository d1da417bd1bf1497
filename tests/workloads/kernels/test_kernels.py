"""The tuned path's kernels against plain torch in float32."""

import time

import pytest
import torch
import torch.nn.functional as F

from parallel.kernel import Kernel
from parallel.packing import moved, pack
from tests.support import rel_error
from tests.workloads.diffusion.models.local import rank_of
from workloads.base import Unavailable
from workloads.diffusion.layers import rotate
from workloads.kernels import choice
from workloads.kernels.fused import is_short, linear_before_elementwise, norm_and_rotate, short_attention
from workloads.quantizing import fp8

needs_hopper = pytest.mark.gpu(capability=9)
ROUNDING = 5e-3  # of bfloat16


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(sum(shape))).to(
        dtype
    )


def kernel_for(backend, tuned=False, device="cuda", in_flight=(), size=72):
    rank = rank_of({"dtype": "bfloat16"}, device)
    rank.mesh.traffic.in_flight = dict.fromkeys(in_flight)
    return choice.attention_kernel(backend, tuned, size, rank)


def test_a_backend_that_this_device_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(Unavailable, match=r"workload.attention=head72 .* size 72 .*these can: flash\)"):
        kernel_for("head72", device="cpu")


@pytest.mark.parametrize(("size", "start", "dtype"), [(8, 0, torch.int64), (6, 0, None), (8, 1, None)])
def test_heads_are_moved_in_words_only_where_they_are_aligned(size, start, dtype):
    x, seen = torch.randn(3, 5, 16).bfloat16()[..., start : start + size], []

    def move(x):
        seen.append(x.dtype)
        return x.transpose(0, 1).contiguous()

    assert moved(move, x).equal(x.transpose(0, 1)) and seen == [dtype or x.dtype]


@needs_hopper
@pytest.mark.parametrize("in_flight", [[], ["a transfer"]])
@pytest.mark.parametrize("tokens_lead", [False, True])  # as a projection leaves them, and as Ulysses does
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "dtype"),
    [(2, 2048, 2048, 16, torch.bfloat16), (3, 77, 333, 3, torch.float16), (1, 300, 5, 1, torch.bfloat16)],
)
@pytest.mark.parametrize("size", [72, 128])
def test_our_kernels(batch, queries, keys, heads, dtype, tokens_lead, in_flight, size):
    whole = 1.5 * noise(batch, max(queries, keys), 3, heads, size, dtype=dtype)
    q, k, v = (
        whole.permute(1, 2, 0, 3, 4).contiguous().permute(2, 0, 1, 3, 4) if tokens_lead else whole
    ).unbind(2)
    qkv = q[:, :queries], k[:, :keys], v[:, :keys]
    out, lse = kernel_for(f"head{size}", in_flight=in_flight, size=size).with_lse(*qkv)
    expected, expected_lse = Kernel("efficient").with_lse(*(x.float() for x in qkv))
    assert rel_error(out, expected) < ROUNDING and rel_error(lse, expected_lse) < 1e-5


@needs_hopper
@pytest.mark.parametrize("factor", [30, 1000])
def test_head128_repeats_the_tasks_whose_scores_overflow(factor):
    q, k, v = noise(3, 2, 5000, 3, 128)
    q[:, 700:900, 1] *= factor
    k[:, -8:] = 0  # the fixed reference comes from these
    out, lse = kernel_for("head128", size=128).with_lse(q, k, v)
    expected, expected_lse = Kernel("efficient").with_lse(q.float(), k.float(), v.float())
    assert rel_error(out, expected) < ROUNDING and rel_error(lse, expected_lse) < 1e-5


@needs_hopper
def test_flash_attention_3():
    pytest.importorskip("flash_attn_interface")
    q, k, v = noise(3, 2, 333, 3, 128)
    out, lse = kernel_for("flash3", size=128).with_lse(q, k, v)
    expected, expected_lse = Kernel("efficient").with_lse(q.float(), k.float(), v.float())
    assert rel_error(out, expected) < ROUNDING and rel_error(lse, expected_lse) < 1e-5


@needs_hopper
@pytest.mark.parametrize("wrong", [0, torch.nan])
def test_a_backend_that_is_fast_but_wrong_is_not_chosen(monkeypatch, capsys, wrong):
    q, k, v = noise(3, 2, 4096, 16, 72)
    monkeypatch.setattr(choice._Head72, "with_lse", lambda self, q, k, v: (v * wrong, v[..., :1]))
    kernel = kernel_for("auto", tuned=True)
    assert rel_error(kernel(q, k, v), Kernel("efficient")(q.float(), k.float(), v.float())) < ROUNDING
    assert kernel.name != "head72" and "head72 is left out" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_slow_first_call_does_not_count_against_a_backend():
    pauses, x = iter([0.3]), noise(8)
    assert choice._seconds(lambda: (time.sleep(next(pauses, 0)), x.neg_())) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [40, 7])  # two parts, and more than one pass takes
def test_the_fused_merge(keys):
    q, k, v = noise(3, 2, 77, 3, 72)
    plain, tuned = (kernel_for("flash", one) for one in (False, True))
    parts = [plain.with_lse(q, *kv) for kv in zip(k.split(keys, 1), v.split(keys, 1), strict=True)]
    merged = (kernel.merge_all(iter(parts), torch.float32) for kernel in (tuned, plain))
    for ours, expected in zip(*merged, strict=True):
        assert rel_error(ours, expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("peers", [1, 3])
def test_the_fused_message(peers):
    q, k, v = noise(2, 77, 3, 6, 72).unbind(2)
    qkv = q.contiguous(), k, v
    assert kernel_for("flash", tuned=True).pack(qkv, peers).equal(pack(qkv, peers))


@needs_hopper
@pytest.mark.parametrize(("width", "before"), [(12288, 3072), (576, 0)])  # cuBLAS refuses the first by row
def test_the_fused_gelu_and_the_fp8_product_equal_their_emulation(width, before):
    x, beside = 3 * noise(2, 77, width), noise(2, 77, before) if before else None
    x[0, 0] *= 1e4
    torch.manual_seed(0)
    layer = fp8.Linear(torch.nn.Linear(before + width, 64).bfloat16().requires_grad_(False))
    expected = layer.after_gelu(x.float().cpu(), None if beside is None else beside.float().cpu())
    out = torch.compile(layer.cuda().after_gelu, fullgraph=True, backend="aot_eager")(x, beside)
    assert max(map(rel_error, out.cpu().flatten(0, 1), expected.flatten(0, 1))) < 3 * ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(37,), (5, 32), (0, 37)])
def test_the_fused_norm_and_rotation(lengths):
    streams = [noise(2, length, 3, 6, 128) for length in lengths]
    gains, rotation = list(noise(2 * len(lengths), 128)), tuple(noise(2, 37, 128).float())
    out = norm_and_rotate(streams, gains, *rotation, 1e-6)
    for part in range(2):
        pairs = zip(streams, gains[part::2], strict=True)
        normed = [F.rms_norm(x[:, :, part].float(), [128], gain.float(), 1e-6) for x, gain in pairs]
        assert rel_error(out[:, :, part], rotate(torch.cat(normed, dim=1), rotation)) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [12, 40])
def test_the_fused_norm_across_heads(heads):
    qkv, gains, rotation = (
        noise(2, 37, 3, heads, 128),
        noise(2, heads * 128),
        tuple(noise(2, 37, 128).float()),
    )
    out = norm_and_rotate([qkv], list(gains), *rotation, 1e-6)
    for part in range(2):
        normed = F.rms_norm(qkv[:, :, part].flatten(2).float(), [heads * 128], gains[part].float(), 1e-6)
        assert rel_error(out[:, :, part], rotate(normed.view(2, 37, heads, 128), rotation)) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "words", "heads", "size"), [(4096, 16, 16, 72), (77, 8, 3, 72), (5, 56, 1, 80)]
)
def test_cross_attention_to_a_short_text(queries, words, heads, size):
    q, kv = noise(2, queries, heads, size), noise(2, words, 2, heads, size)
    bias = q.new_zeros(2, 1, 1, words)
    bias[0, ..., 1:], bias[1, ..., -3:] = -10000, -10000
    qkv = (x.float().transpose(1, 2) for x in (q, *kv.unbind(2)))
    expected = F.scaled_dot_product_attention(*qkv, bias.float()).transpose(1, 2)
    assert is_short(q, kv) and rel_error(short_attention(q, kv, bias), expected) < ROUNDING


@pytest.mark.gpu
@torch.no_grad()
def test_a_large_product_leaves_its_bias_to_the_next_kernel():
    layer = torch.nn.Linear(64, 4096, device="cuda", dtype=torch.bfloat16)
    layer.bias.normal_()
    x = torch.randn(2, 16384, 64, device="cuda", dtype=torch.bfloat16)
    doubled = torch.compile(lambda x: 2 * linear_before_elementwise(layer, x), fullgraph=True)
    assert rel_error(doubled(x), 2 * layer(x)) < ROUNDING
    with torch.profiler.profile() as profile:
        doubled(x)
    assert "aten::mm" in {event.key for event in profile.key_averages()}
