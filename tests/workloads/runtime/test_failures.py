"""Errors as libraries word them."""

import pytest

from workloads.runtime.failures import classify, shortened


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", "oom"),
        (
            "ncclUnhandledCudaError: Call to CUDA function failed.\nFailed to CUDA calloc 10485760 bytes",
            "oom",
        ),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom"),
        ("Triton Error [CUDA]: out of memory", "oom"),
        ("out of resource: shared memory, Required: 262144, Hardware limit: 232448", "failed"),
        ("Call to ibv_reg_mr failed with error Cannot allocate memory", "failed"),  # a limit on pinning
        ("CUDA error: an illegal memory access was encountered", "failed"),
    ],
)
def test_only_a_lack_of_memory_is_oom(message, status):
    assert classify(RuntimeError(message), 1) == (status, f"rank 1: RuntimeError: {message}")
    wrapped = ValueError("the model could not be loaded")
    wrapped.__cause__ = RuntimeError(message)
    assert classify(wrapped, 1)[0] == status


def test_triton_without_a_compiler_is_told_the_way_round():
    error = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    assert classify(error, 0)[1].endswith("run with compile=false")


def test_a_long_error_keeps_the_advice_at_its_end():
    advice = "Last error: Cannot allocate shared memory; try NCCL_SHM_DISABLE=1"
    error = RuntimeError(f"NCCL error in: {'/a/long/path' * 100}, unhandled system error\n{advice}")
    reason = shortened(classify(error, 1)[1])
    assert (
        reason.startswith("rank 1: RuntimeError: NCCL error")
        and reason.endswith(advice)
        and len(reason) < 700
    )
