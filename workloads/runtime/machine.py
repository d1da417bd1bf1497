"""This module gives a rank its device, connects it to its peers, and describes its software."""

import multiprocessing
import os
import platform
import re
import socket
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parallel import torch_internals
from parallel.mesh import ProcessGroups
from results.store.records import Point
from workloads import memory
from workloads.config import PointConfig
from workloads.runtime import compile_cache, nccl
from workloads.runtime.gpus import VISIBLE

_PACKAGES = ("shardsweep", "diffusers", "transformers", "triton")
# Variables that name a node's devices are left out, since they rightly differ between a sweep's jobs.
_SPEED_VARIABLES = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
    "OPENBLAS_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCHDYNAMO_DISABLE",
    "TORCH_COMPILE_DISABLE",
)

INHERITED = dict(os.environ)  # for a user's program, which must not get the settings that `join` adds


@dataclass(frozen=True)
class Hardware:
    """Hardware describes the device that a rank was given. A program that the rank starts may use it."""

    gpus: int = 0  # on its node
    name: str = ""
    bus_id: str = ""
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Place:
    """A Place holds the device and the process groups that a rank keeps for its whole job."""

    device: torch.device
    name: str
    shared: bool
    control: dist.ProcessGroup
    groups: ProcessGroups = field(default_factory=ProcessGroups)
    hardware: Hardware = field(default_factory=Hardware)


def confine(gpus: str) -> None:
    """Leave only these GPUs to the ranks that are forked from this process, and to their programs."""
    os.environ[VISIBLE] = INHERITED[VISIBLE] = gpus


def join(point: Point, starts_program: bool = False) -> Place:
    """Take a device and join the process group that the elastic agent describes in the environment.

    A rank that only starts a program stays on the CPU, so that the program has the whole GPU.
    """
    world_size = int(os.environ["WORLD_SIZE"])
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if world_size != point.processes:
        raise RuntimeError(f"the job has {world_size} ranks, but the plan asks for {point.processes}")

    config: PointConfig[Any] = PointConfig.of(point.config)
    torch.set_num_threads(config.threads)
    survey = _survey_in_a_fork if starts_program else _survey
    hardware = survey(config.device, local_rank)
    gpus = hardware.gpus
    if config.device == "cuda" and not gpus:
        raise RuntimeError(f"device=cuda, but torch {torch.__version__} sees no GPU")
    shared = local_size > gpus if gpus else local_size * config.threads > _cores()

    _set_variables(config, gpus, shared, starts_program)
    if gpus:
        used = nccl.backend(INHERITED | config.env if starts_program else os.environ)
        hardware = replace(hardware, environment=hardware.environment | {"nccl backend": used})

    on_gpu = gpus and not starts_program
    device = torch.device("cuda", local_rank % gpus) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    # The agent enforces each point's timeout; a collective must not give up first and blame a healthy rank.
    timeout = timedelta(days=7)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(control, dist.ProcessGroup)
    return Place(device, hardware.name, shared, control, ProcessGroups(timeout), hardware)


def _set_variables(config: PointConfig[Any], gpus: int, shared: bool, starts_program: bool) -> None:
    """Set this rank's variables for gloo, NCCL and the compilers. The point's `env` overrides them."""
    settings = compile_cache.defaults(INHERITED) | nccl.safe_defaults(os.environ)
    if gpus and os.environ["WORLD_SIZE"] != "1":
        settings |= nccl.log_settings()
    local_address = _address_towards(os.environ["MASTER_ADDR"])
    if local_address.startswith("127."):
        # NCCL's RAS service would listen on a fixed port.
        loopback = "lo0" if platform.system() == "Darwin" else "lo"
        settings |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NCCL_RAS_ENABLE": "0"}
    elif "GLOO_SOCKET_IFNAME" not in os.environ:
        # gloo would go by the host's name, which may resolve to loopback or not at all.
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == local_address for address in addresses):
                settings["GLOO_SOCKET_IFNAME"] = INHERITED["GLOO_SOCKET_IFNAME"] = name
    if gpus and shared:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        settings |= {"NCCL_HOSTID": f"shardsweep-{os.environ['RANK']}", "NCCL_IB_DISABLE": "1"}
    if INHERITED.pop("SHARDSWEEP_DEFAULT_THREADS", None):  # the runner's count is the largest of all its jobs
        INHERITED["OMP_NUM_THREADS"] = str(config.threads)
    if not starts_program:  # otherwise they are meant for the program, and may undo this rank's rendezvous
        settings |= config.env
    os.environ.update(settings)


def _survey(wanted: str, local_rank: int) -> Hardware:
    gpus = 0 if wanted == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    return Hardware(gpus, device_name(device), bus_id(device), environment(device))


def device_name(device: torch.device) -> str:
    """Return the name of a GPU or of this machine's CPU, as the column `device` has it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()


def _survey_in_a_fork(wanted: str, local_rank: int) -> Hardware:
    """Survey the hardware from a child process, so that this one never initialises CUDA."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_survey, wanted, local_rank).result()


def bus_id(device: torch.device) -> str:
    """Return a GPU's PCI address, which unlike its index does not depend on CUDA_VISIBLE_DEVICES."""
    if device.type != "cuda":
        return ""
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def conditions(config: PointConfig[Any], starts_program: bool) -> dict[str, str]:
    """Return the settings that affect a point's time but are not in its config."""
    env = INHERITED | config.env
    threads = env.get("OMP_NUM_THREADS", "") if starts_program else str(torch.get_num_threads())
    variables = " ".join(f"{name}={env[name]}" for name in _SPEED_VARIABLES if name in env)
    return {"threads": threads, "variables": variables or "none"}


def start_clean(device: torch.device, seed: int) -> None:
    """Reset the state that an earlier point may have left behind, except for its compiled code."""
    torch.set_float32_matmul_precision("highest")
    torch.manual_seed(seed)
    memory.release()
    if device.type == "cuda":
        torch_internals.free_cublas_workspaces()


def forget_compiled() -> None:
    if torch_internals.has_compiled():  # on a GPU, a needless reset would take seconds to import Inductor
        torch.compiler.reset()


def unseen_gpus(config: PointConfig[Any]) -> str | None:
    """Return a warning for a rank that found no GPU, if its Slurm job was meant to have some."""
    request = config.launcher.get("gpu_request")
    if config.device == "cpu" or request is None:
        return None
    if request == "none":
        return (
            f"launcher.gpu_request=none leaves GPUs to the partition, but torch {torch.__version__} sees "
            "none; ask for them with launcher.gpu_request=gres, or set device=cpu"
        )
    return f"the job reserved GPUs, but torch {torch.__version__} sees none"


def _address_towards(master: str) -> str:
    """Return the address from which this machine reaches the first node. A UDP connect sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return f"cpu ({found[1]})"
    return f"cpu ({platform.machine()})"


@cache
def environment(device: torch.device) -> dict[str, str]:
    """Return the versions of Python, the system and the libraries that a rank runs on."""
    found = {"python": platform.python_version(), "system": platform.platform()}
    found["torch"] = str(torch.__version__)
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if device.type == "cuda":
        found["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found
