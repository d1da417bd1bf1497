"""This module describes the machine's NVIDIA GPUs through NVML, which needs no CUDA context and no torch."""

import ctypes
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pynvml

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    uuid: str  # which CUDA_VISIBLE_DEVICES takes. CUDA and NVML may give a card different indices
    bus_id: str
    mig: bool
    handle: Any = field(compare=False, repr=False)

    def pids(self) -> list[int]:
        """Return the ids of the processes that compute on this GPU. In a container they are the host's."""
        with suppress(pynvml.NVMLError):
            return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
        return []


def installed() -> list[Gpu]:
    """Return every GPU in NVML's order, or an empty list if NVML is missing or fails."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    mig = False
    with suppress(pynvml.NVMLError):  # most cards have no MIG
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), bus_id, mig, handle)


def visible(listed: str | None) -> list[Gpu] | None:
    """Return the GPUs that this value of CUDA_VISIBLE_DEVICES selects, or None if NVML cannot tell."""
    gpus = installed()
    if not gpus or "MIG-" in (listed or ""):
        return None
    names = [gpu.uuid for gpu in gpus] if listed is None else [name.strip() for name in listed.split(",")]
    by_index = [gpu.uuid for gpu in gpus]
    if len(gpus) > 1 and any(name.isdecimal() for name in names):
        by_index = cuda_order() or by_index
    indexed = {str(index): name for index, name in enumerate(by_index)}
    found: list[Gpu] = []
    for name in (indexed.get(name, name) for name in names):
        meant = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
        if len(meant) != 1:  # CUDA too stops at the first that names no GPU
            break
        found.append(meant[0])
    repeated = len({gpu.uuid for gpu in found}) < len(found)
    return None if repeated or any(gpu.mig for gpu in found) else found


def cuda_order() -> list[str]:
    """Return the UUIDs of all GPUs in CUDA's order, which puts the fastest first. Empty if CUDA cannot tell.

    A child process asks, so that this one never initialises CUDA.
    """
    env = {name: value for name, value in os.environ.items() if name != VISIBLE}
    return subprocess.run(
        [sys.executable, "-P", __file__], env=env, capture_output=True, text=True
    ).stdout.split()


def _ask_cuda() -> Iterator[str]:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid(raw, device)
        yield f"GPU-{uuid.UUID(bytes=raw.raw)}"


def distances(gpus: Sequence[Gpu]) -> list[list[int]]:
    """Return the distance between each two GPUs: 0 over NVLink, and more for each PCIe bridge or socket."""
    rows = []
    for gpu in gpus:
        rows.append([0 if gpu is other else _distance(gpu, other) for other in gpus])
    return rows


def _distance(gpu: Gpu, other: Gpu) -> int:
    with suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(gpu.handle, other.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return 0
    level = pynvml.NVML_TOPOLOGY_SYSTEM
    with suppress(pynvml.NVMLError):
        level = pynvml.nvmlDeviceGetTopologyCommonAncestor(gpu.handle, other.handle)
    return 1 + int(level)


if __name__ == "__main__":
    print(*_ask_cuda())
