"""The GPU kernels of FP8 and sparse attention, against their definition in plain torch and against SDPA."""

import pytest
import torch

from parallel.kernel import Kernel
from tests.support import rel_error
from tests.workloads.kernels.test_kernels import ROUNDING, noise
from workloads.kernels import blockwise, e4m3, lossy_attention
from workloads.kernels.blockwise import Selection
from workloads.sparsity.blocks import Blocks

pytestmark = pytest.mark.gpu(capability=9)


def on_gpu(kernel, q, k, v, dtype, fp8, selection):
    from workloads.kernels import blockwise_gpu

    mean = blockwise.key_mean(k) if fp8 and not e4m3.is_packed(k) else None
    ours = blockwise_gpu.attend(q, k, v, mean, dtype, fp8, selection, kernel)
    return ours, blockwise.attend(q, k, v, mean, torch.float32, fp8, selection)


def shuffled(tokens, text, masked, block_size):
    order = torch.randperm(tokens, generator=torch.Generator().manual_seed(0)).cuda()
    blocks = Blocks(block_size, 0.4, tokens - text, tokens, tokens - masked)
    return Selection(order, order[: tokens - masked], block_size, blocks.choose)


@pytest.mark.parametrize(("kernel", "size"), [("head128", 128), ("triton", 128), ("triton", 72)])
@pytest.mark.parametrize(
    ("fp8", "tokens", "selection"),
    [(True, 1500, None), (True, 77, None), (True, 1500, (200, 150, 128)), (False, 1500, (0, 0, 256))],
)
def test_a_kernel_computes_the_definition(kernel, size, fp8, tokens, selection):
    q, k, v = noise(2, tokens, 3, 3, size).unbind(2)
    growth = torch.logspace(-1, 0.5, tokens, device="cuda").bfloat16()[:, None, None]  # so that scales differ
    qkv = q * growth, k * growth + 3, v * growth**3
    (out, lse), (expected, expected_lse) = on_gpu(
        kernel, *qkv, q.dtype, fp8, selection and shuffled(tokens, *selection)
    )
    # In FP8 the tensor cores add with fewer bits, which tips some weights to the next code.
    assert rel_error(out, expected) < (2e-2 if fp8 else ROUNDING) and rel_error(lse, expected_lse) < 2e-3


@pytest.mark.parametrize("size", [128, 72])
def test_packed_tensors_give_what_unpacked_ones_do(size):
    q, k, v = noise(2, 700, 3, 3, size).unbind(2)
    mean = blockwise.key_mean(k)
    packed = lossy_attention.pack(q), lossy_attention.pack(k, mean), lossy_attention.pack(v)
    assert packed[1].equal(e4m3.pack(k, mean))
    outputs = [lossy_attention.attend(*qkv, q.dtype, fp8=True)[0] for qkv in (packed, (q, k, v))]
    assert rel_error(*outputs) < ROUNDING


def test_a_long_sum_in_fp8_loses_nothing():
    q, k, v = noise(3, 1, 32760, 2, 128)
    out, _ = lossy_attention.attend(q[:, :256], k, v + 1, q.dtype, fp8=True)
    assert rel_error(out, Kernel("flash")(q[:, :256], k, v + 1)) < 1e-2


def test_sharp_attention_and_empty_blocks_stay_finite_in_fp8():
    q, k, v = noise(3, 1, 1024, 2, 128)
    v[:, 256:512] = 0
    (out, _), (expected, _) = on_gpu("head128", 50 * q, k, v, q.dtype, True, None)
    assert rel_error(out, expected) < 5e-2
