"""This benchmark measures how much a background transfer slows the computation beside it, on one GPU.

A copy on a second stream stands in for NCCL's kernel. It has NCCL's number of blocks, moves the bytes twice
(into the receiver's buffer, and out of it), and is paced to last as long as NVLink would take.

python -m benchmarks.overlap
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.language.extra.cuda import globaltimer

from parallel.torch_internals import stall_stream

Run = Callable[[], object]

TOKENS, HEADS, WIDTH = 4608, 24, 3072  # Flux at 1024 px
LINK_BYTES_PER_S = 300e9  # about what the h100 profile gives for these sizes
SEND_BLOCKS, GATHER_BLOCKS = 32, 24  # NCCL's channels on H100s that NVSwitch joins
_CHUNK, _ROUNDS = 32768, 10
_LATE_CYCLES = 10_000  # a few microseconds, in which the computing fills the card


@triton.jit
def _paced_copy(source, target, chunks, chunk_ns, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    due = globaltimer()
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        at = chunk * CHUNK + tl.arange(0, CHUNK)
        tl.store(target + at, tl.load(source + at))
        due += chunk_ns
        now = globaltimer()
        while now < due:
            now = globaltimer()


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def transfer(size: int, blocks: int) -> Run:
    source, target = noise(2, size)  # of two bytes each
    chunks = size // _CHUNK
    chunk_ns = round(1e9 * size / LINK_BYTES_PER_S * blocks / chunks)
    return lambda: _paced_copy[(blocks,)](source, target, chunks, chunk_ns, _CHUNK, num_warps=16)


def attention(tokens: int, backend: SDPBackend) -> Run:
    q, k, v = noise(3, 1, HEADS, tokens, WIDTH // HEADS)

    def run() -> None:
        with sdpa_kernel(backend):
            F.scaled_dot_product_attention(q, k, v)

    return run


def block(tokens: int) -> Run:
    """Return a run of the products and attention of a single-stream Flux block, on one rank's tokens."""
    x, up, down = noise(tokens, WIDTH), noise(7 * WIDTH, WIDTH) / 55, noise(WIDTH, 5 * WIDTH) / 124
    q, (k, v) = noise(1, HEADS, tokens, WIDTH // HEADS), noise(2, 1, HEADS, TOKENS, WIDTH // HEADS)

    def run() -> None:
        wide = F.linear(F.layer_norm(x, [WIDTH]), up)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(q, k, v)
        F.linear(F.gelu(wide[:, : 5 * WIDTH]), down)

    return run


def beside(copy: Run, compute: Run, late: bool) -> None:
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        if late:
            stall_stream(_LATE_CYCLES)
        copy()
    compute()
    main.wait_stream(side)


def seconds(*runs: Run) -> list[float]:
    """Time each run from a CUDA graph. The runs take turns, so a GPU that heats up slows them all alike."""
    graphs = [torch.cuda.CUDAGraph() for _ in runs]
    for graph, run in zip(graphs, runs, strict=True):
        run()
        with torch.cuda.graph(graph):
            for _ in range(_ROUNDS):
                run()

    def replay(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _ROUNDS

    turns = [[replay(graph) for graph in graphs] for _ in range(9)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Times in µs.")
    print("The loss is what both take beyond the longer, as a share of the shorter.")
    print(f"{'':26}{'compute':>8}{'copy':>8}{'both':>8}{'loss':>6}{'copy late':>11}{'loss':>6}")
    for ranks in (2, 4, 8):
        tokens = TOKENS // ranks
        kv_bytes = 4 * tokens * WIDTH  # a rank's keys and values
        cases = {
            "ring, cuDNN": (attention(tokens, SDPBackend.CUDNN_ATTENTION), kv_bytes, SEND_BLOCKS),
            "ring, flash": (attention(tokens, SDPBackend.FLASH_ATTENTION), kv_bytes, SEND_BLOCKS),
            "ring, 2048 px": (attention(4 * tokens, SDPBackend.CUDNN_ATTENTION), 4 * kv_bytes, SEND_BLOCKS),
            "patch": (block(tokens), kv_bytes * (ranks - 1), GATHER_BLOCKS),
            "fsdp": (block(tokens), 24 * WIDTH**2 * (ranks - 1) // ranks, GATHER_BLOCKS),
        }
        for name, (compute, size, blocks) in cases.items():
            copy = transfer(size, blocks)
            together = (partial(beside, copy, compute, late) for late in (False, True))
            alone, moving, *both = (1e6 * taken for taken in seconds(compute, copy, *together))
            early, late = ((taken - max(alone, moving)) / min(alone, moving) for taken in both)
            figures = f"{alone:8.0f}{moving:8.0f}{both[0]:8.0f}{early:6.2f}{both[1]:11.0f}{late:6.2f}"
            print(f"{ranks} ranks, {name:17}{figures}", flush=True)


if __name__ == "__main__":
    main()
