"""This machine's NVIDIA GPUs, as NVML describes them. Asking it takes no CUDA context and no torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES gives it: an index, or the start of a UUID
    uuid: str
    bus_id: str
    mig: bool
    handle: Any = field(compare=False, repr=False)

    def pids(self) -> list[int]:
        """The processes that compute on it, by the host's ids, which in a container are not ours."""
        with suppress(pynvml.NVMLError):
            return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
        return []


def installed() -> list[Gpu]:
    """Every GPU, in NVML's order. Empty where NVML is missing or fails."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def _describe(index: int) -> Gpu:
    handle, mig = pynvml.nvmlDeviceGetHandleByIndex(index), False
    with suppress(pynvml.NVMLError):  # most cards have no MIG
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    return Gpu(str(index), pynvml.nvmlDeviceGetUUID(handle), bus_id, mig, handle)


def visible(listed: str | None) -> list[Gpu] | None:
    """The GPUs that this value of CUDA_VISIBLE_DEVICES leaves, or None if NVML cannot tell."""
    if not (gpus := installed()) or "MIG-" in (listed or ""):
        return None
    found: list[Gpu] = []
    for name in [gpu.name for gpu in gpus] if listed is None else map(str.strip, listed.split(",")):
        meant = [
            gpu for gpu in gpus if name == gpu.name or (name[:4] == "GPU-" and gpu.uuid.startswith(name))
        ]
        if len(meant) != 1:  # CUDA too stops at the first that names no GPU
            break
        found.append(replace(meant[0], name=name))
    repeated = len({gpu.uuid for gpu in found}) < len(found)
    return None if repeated or any(gpu.mig for gpu in found) else found


def distances(gpus: Sequence[Gpu]) -> list[list[int]]:
    """Between each two: 0 over NVLink, and otherwise more for each PCIe bridge or socket on the way."""
    return [[0 if one is other else _distance(one, other) for other in gpus] for one in gpus]


def _distance(one: Gpu, other: Gpu) -> int:
    with suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(one.handle, other.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return 0
    level = pynvml.NVML_TOPOLOGY_SYSTEM
    with suppress(pynvml.NVMLError):
        level = pynvml.nvmlDeviceGetTopologyCommonAncestor(one.handle, other.handle)
    return 1 + int(level)
