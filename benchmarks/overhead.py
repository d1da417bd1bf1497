"""Measure the GPU memory outside torch's allocator: the CUDA context, and NCCL communicators with no peer.

It reads the whole GPU's use, so nothing else may be on it.

python -m benchmarks.overhead
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel


@triton.jit
def _ones(x):  # type: ignore[no-untyped-def]
    tl.store(x + tl.arange(0, 128), 1.0)


def show(what: str) -> None:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    print(f"{what:30}{(total - free - torch.cuda.memory_reserved()) / 2**20:8.0f} MiB", flush=True)


def main() -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    show("the context")
    x = torch.randn(1, 24, 2048, 128, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(128, 128, device="cuda", dtype=torch.bfloat16)

    def work() -> None:
        y = F.gelu(F.linear(F.layer_norm(x, [128]), weight, weight[0]))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(y, y, y)
        _ones[(1,)](y)

    work()
    show("+ cuBLAS, cuDNN and Triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(1000):
            work()
    graph.replay()
    show("+ a graph of 5,000 kernels")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for number in (1, 2, 3):
        dist.all_reduce(weight, group=dist.new_group([0]))
        show(f"+ communicator {number}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
