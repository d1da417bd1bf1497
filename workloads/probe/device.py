"""This module checks what a device can compute. `isolated` runs these checks in a child process."""

import math
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from results import units
from workloads.attention import backends
from workloads.attention.spec import SDPA_BACKENDS
from workloads.base import Unavailable
from workloads.probe import software
from workloads.probe.findings import Finding, Missing
from workloads.probe.isolated import Check
from workloads.spec import ONE_PASS

_DTYPES = ("float32", "float16", "bfloat16")


def checks(name: str, every_gpu: bool, matmul_size: int | None, iterations: int) -> list[Check]:
    """Return the checks for a device, without touching the device."""
    device = torch.device(name)
    found: list[Check] = []

    def add(section: str, check: str, function: Callable[..., Finding | str | None], *args: object) -> None:
        def run() -> Finding | str | None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            return function(device, *args)

        found.append((section, check, run))

    if device.type == "cpu":
        found += [("hardware", "gpu", _no_gpu), ("hardware", "memory", _host_memory)]
    else:
        if every_gpu:
            for index in range(torch.cuda.device_count()):
                found.append(("hardware", f"gpu {index}", partial(_gpu, index)))
        add("hardware", f"architecture of gpu {device.index}", _architecture_support)
    for dtype in _DTYPES[1:]:
        add("operations", f"matmul {dtype}", _matmul, dtype)
    add("operations", "layer_norm bfloat16", _layer_norm, "bfloat16")
    for backend in SDPA_BACKENDS:
        for dtype in _DTYPES:
            add("sdpa", f"{backend} {dtype}", _sdpa, dtype, backend)
    size = matmul_size or (8192 if device.type == "cuda" else 512)
    for dtype in _DTYPES:
        add("speed", f"matmul {dtype}", _matmul_rate, dtype, size, iterations)
    return found


def _no_gpu() -> str:
    raise Missing("none in use; the checks below ran on the CPU")


def _host_memory() -> str:
    memory = psutil.virtual_memory()
    return f"{units.size(memory.available)} free of {units.size(memory.total)}"


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    return f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {units.size(free)} free of {units.size(total)}"


def _architecture_support(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return software.coverage(software.architectures(), name)


def _inputs(device: torch.device, dtype: str, count: int, *shape: int) -> list[Tensor]:
    """Return random inputs. They are drawn on the CPU, so that only the kernel under test can fail."""
    return [torch.randn(shape).to(getattr(torch, dtype)).to(device) for _ in range(count)]


def _verify(out: Tensor, function: Callable[..., Tensor], inputs: list[Tensor]) -> None:
    """Raise `ArithmeticError` unless a kernel's result agrees with float64 on the CPU."""
    reference = function(*(x.cpu().double() for x in inputs))
    error = float((out.cpu() - reference).norm() / reference.norm())
    if not error <= ONE_PASS[str(out.dtype).removeprefix("torch.")]:
        raise ArithmeticError(f"the result is off by {error:.1e}")


def _matmul(device: torch.device, dtype: str) -> None:
    a, b = _inputs(device, dtype, 2, 128, 128)
    _verify(a @ b, torch.matmul, [a, b])


def _layer_norm(device: torch.device, dtype: str) -> None:
    [x] = _inputs(device, dtype, 1, 64, 256)
    norm = partial(F.layer_norm, normalized_shape=[256])
    _verify(norm(x), norm, [x])


def _sdpa(device: torch.device, dtype: str, backend: str) -> Finding | str | None:
    if device.type == "cpu" and backend in ("cudnn", "efficient"):
        raise Missing("it needs a GPU")
    q, k, v = _inputs(device, dtype, 3, 2, 4, 128, 64)
    try:
        chosen = backends.sdpa_choice(backend, q, k, v)
    except Unavailable as error:
        return {"status": "fail", "detail": str(error).partition(": ")[2]}
    with backends.only(backend):
        out = F.scaled_dot_product_attention(q, k, v)
    _verify(out, F.scaled_dot_product_attention, [q, k, v])
    return f"pass, with {chosen}" if backend == "auto" else None


def _matmul_rate(device: torch.device, dtype: str, size: int, iterations: int) -> Finding:
    a, b = torch.randn(2, size, size, device=device, dtype=getattr(torch, dtype))

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            product = a @ b
        product[0, 0].item()  # waits for the device
        return (time.perf_counter() - start) / count

    seconds_each(1)
    # A dtype that is emulated can be a hundred times slower, so stop at about a second.
    count = min(iterations, math.ceil(1 / seconds_each(1)))
    seconds = seconds_each(count)
    return {"detail": f"size {size}", "tflops": 2 * size**3 / seconds / 1e12, "latency_s": seconds}
