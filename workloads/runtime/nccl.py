"""This module chooses NCCL's settings, and reads from its log which transports it used."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch

_REWRITTEN = "TORCH_DIST_USE_NCCL2"
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# As in "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA", or "via P2P/CUMEM".
_CONNECTION = re.compile(rb"NCCL INFO Channel .* via (NET/[^/\n]+|\w+)")


def safe_defaults(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to a rank's environment. A value that the user has set is left alone."""
    # From torch 2.15, "nccl" is a rewritten backend on which no strategy has run.
    defaults = {_REWRITTEN: "0"}
    # With registered buffers, a CUDA graph can hang across nodes (NVIDIA/nccl issue 2389), and under
    # expandable segments (pytorch/torchtitan issue 3306).
    several_nodes = env.get("WORLD_SIZE") != env.get("LOCAL_WORLD_SIZE")
    expandable = any(re.search(r"expandable_segments\s*:\s*True", env.get(name, "")) for name in _ALLOCATOR)
    if several_nodes or expandable:
        defaults["NCCL_GRAPH_REGISTER"] = "0"
    return {name: value for name, value in defaults.items() if name not in env}


def backend(env: Mapping[str, str]) -> str:
    """Return which of torch's two NCCL backends a process with this environment gets."""
    # torch's version compares as a version, not as text.
    return "nccl2" if torch.__version__ >= "2.15" and env.get(_REWRITTEN) != "0" else "legacy"


def log_settings() -> dict[str, str]:
    """Return the variables that make NCCL log its connections, and nothing for each collective."""
    if os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}


def transports(log: Path) -> set[str]:
    """Return the transports in this rank's log, by NCCL's names: P2P, SHM, NET/IB, NET/Socket and so on.

    NCCL has no API that reports them.
    """
    names: set[bytes] = set()
    with log.open("rb") as lines:
        for line in lines:
            names.update(_CONNECTION.findall(line))
    return {name.decode(errors="replace") for name in names}
