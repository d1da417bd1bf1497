"""This module builds a program's environment, so that it finds its rank both on Slurm and locally."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from results.store.fence import RUNNER_VARIABLE
from results.store.origin import COMMIT_VARIABLE
from workloads.runtime.machine import INHERITED
from workloads.script.spec import PATH_BEFORE_SETUP

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

_FROM_AGENT = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL_")
# srun started one runner on each node, so these describe the runners and not the program's ranks.
_OF_RUNNER = re.compile(
    r"PMIX?_|SLURM_(PROCID|LOCALID|GTIDS|NTASKS|NPROCS|TASK_PID|STEP_NUM_TASKS|STEP_TASKS_PER_NODE)"
)
_SETS_ADDRESS = re.compile(r"tcp://|MASTER_PORT[\"']?\]? *=[^=]")
_OF_SLURM = re.compile(r"\b(?:SLURM_\w+|scontrol)\b")
_READS_TORCHRUNS = re.compile(r"\b(LOCAL_RANK|RANK|WORLD_SIZE)\b")


def of_rank(asked: dict[str, str], code: str = "") -> dict[str, str]:
    """Return the user's environment with what torchrun adds, and without what shardsweep set for its ranks.

    `code` is the text of the program and of its arguments. MASTER_PORT is for the caller to set.
    """
    env = _inherited() | {name: value for name, value in os.environ.items() if name.startswith(_FROM_AGENT)}
    slurm = _slurm_nodes() | _slurm_task()
    named = set(_OF_SLURM.findall(code))
    # Outside Slurm, only a program that needs these gets them. Any other might look for the rest of Slurm.
    needs_only_these = "SLURM_PROCID" in named and named <= slurm.keys() and not _READS_TORCHRUNS.search(code)
    if _is_on_slurm() or needs_only_these:
        env |= slurm
    # With the agent's store every rank is a client, so nobody would serve an address that the program sets.
    return env | {AGENT_STORE: str(not _SETS_ADDRESS.search(code))} | asked


def of_node(asked: dict[str, str], port: int) -> dict[str, str]:
    """Return the environment of a program that starts ranks itself. It describes the node, and no rank."""
    place = {
        "NNODES": os.environ["GROUP_WORLD_SIZE"],
        "NODE_RANK": os.environ["GROUP_RANK"],
        "NPROC_PER_NODE": os.environ["LOCAL_WORLD_SIZE"],
        "MASTER_ADDR": os.environ["MASTER_ADDR"],
        "MASTER_PORT": str(port),
    }
    for_torchrun = {f"PET_{name}": value for name, value in place.items()}  # the defaults of its options
    env = {name: value for name, value in _inherited().items() if not name.startswith(_FROM_AGENT)}
    return env | (_slurm_nodes() if _is_on_slurm() else {}) | place | for_torchrun | asked


def for_command(env: dict[str, str]) -> dict[str, str]:
    """Return `env` with unbuffered Python, and with this Python's bin folder at the end of PATH."""
    path = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return {"PYTHONUNBUFFERED": "1"} | env | {"PATH": path}


def python(launcher: Mapping[str, Any]) -> str:
    """Return the Python that `launcher.setup` has activated, or else the one that runs this rank."""
    setup = launcher.get("setup") or []
    path = INHERITED.get("PATH", "")
    found = shutil.which("python3", path=path)
    if not (setup and found) or launcher.get("wrapper"):
        return sys.executable
    before = INHERITED.get(PATH_BEFORE_SETUP, path)
    added = Counter(path.split(os.pathsep)) - Counter(before.split(os.pathsep))
    # conda leaves PATH as it is if the environment was already active where the job was submitted.
    activates = any(re.search(r"\bactivate\b", line) for line in setup)
    is_activated = activates or Path(found).parent in map(Path, added)
    return found if is_activated else sys.executable


def _inherited() -> dict[str, str]:
    """Return the environment that this rank inherited, without what shardsweep and srun added to it."""
    ours = ("PYTORCH_NVML_BASED_CUDA_CHECK", PATH_BEFORE_SETUP, RUNNER_VARIABLE, COMMIT_VARIABLE)
    env = {
        name: value for name, value in INHERITED.items() if name not in ours and not _OF_RUNNER.match(name)
    }
    first, _, rest = env.pop("PYTHONPATH", "").partition(os.pathsep)
    is_checkout = first == str(Path(__file__).resolve().parents[2])
    path = rest if is_checkout else os.pathsep.join(filter(None, [first, rest]))
    if path:
        env["PYTHONPATH"] = path
    return env


def _is_on_slurm() -> bool:
    return "SLURM_JOB_ID" in INHERITED


def _slurm_nodes() -> dict[str, str]:
    """Return Slurm's variables for the nodes of this point, which may be only part of an allocation."""
    nodes, local_size = os.environ["GROUP_WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
    env = {
        "SLURM_NODEID": os.environ["GROUP_RANK"],
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_TASKS_PER_NODE": local_size if nodes == "1" else f"{local_size}(x{nodes})",
    }
    names = INHERITED.get("SLURMD_NODENAME" if nodes == "1" else "SLURM_STEP_NODELIST")
    return env | (dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), names) if names else {})


def _slurm_task() -> dict[str, str]:
    """Return the variables that srun would have set if it had started each rank as a task."""
    rank = int(os.environ["RANK"])
    local_rank = int(os.environ["LOCAL_RANK"])
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    first = rank - local_rank
    env = {
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local_rank),
        "SLURM_GTIDS": ",".join(map(str, range(first, first + local_size))),
        "SLURM_NTASKS_PER_NODE": str(local_size),
        "SLURM_STEP_TASKS_PER_NODE": _slurm_nodes()["SLURM_TASKS_PER_NODE"],
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), os.environ["WORLD_SIZE"]),
    }
    cpus = INHERITED.get("SLURM_CPUS_PER_TASK", "")
    if cpus.isdecimal():
        env["SLURM_CPUS_PER_TASK"] = str(max(1, int(cpus) // local_size))
    return env
