"""Errors as libraries word them."""

import pytest

from workloads.runtime import transport
from workloads.runtime.failures import classify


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


def test_transports_are_those_that_nccl_connected_not_those_that_it_found(tmp_path):
    lines = [
        "NET/Socket : Using [0]eth0:10.0.0.1<0>",
        "Channel 00/02 : 0 1 2 3",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "Channel 01 : 1[1] -> 2[2] via SHM/direct/direct",
        "Channel 00/0 : 3[3] -> 4[0] [send] via NET/IB/0/GDRDMA",
        "Channel 02/1 : 4[0] -> 3[3] [receive] via NET/AWS Libfabric/1/GDRDMA/Shared",
    ]
    (tmp_path / "log").write_text("".join(f"node0:11:12 [0] NCCL INFO {line}\n" for line in lines))
    assert transport.logged(tmp_path / "log") == {"P2P", "SHM", "NET/IB", "NET/AWS Libfabric"}
