"""Starts a program on each rank as torchrun would have, or once a node, with a rendezvous of its own."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from torch.distributed import TCPStore

from workloads.base import Rank
from workloads.runtime import processes
from workloads.runtime.machine import INHERITED

_FROM_AGENT = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL_")

# Its input closes however the rank ends, SIGKILL included.
_GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"


def environment(asked: dict[str, str], port: int) -> dict[str, str]:
    """The user's, and what the elastic agent adds; not what shardsweep set for its own ranks."""
    env = INHERITED | {name: value for name, value in os.environ.items() if name.startswith(_FROM_AGENT)}
    env.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    first, _, rest = env.pop("PYTHONPATH", "").partition(os.pathsep)
    ours = first == str(Path(__file__).resolve().parents[2])
    if path := rest if ours else os.pathsep.join(filter(None, [first, rest])):
        env["PYTHONPATH"] = path
    return env | asked | {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def node_environment(asked: dict[str, str], port: int) -> dict[str, str]:
    """The environment of a program that starts its own ranks: its node's place, and no rank's."""
    env = {name: value for name, value in environment({}, port).items() if not name.startswith(_FROM_AGENT)}
    place = {
        "NNODES": os.environ["GROUP_WORLD_SIZE"],
        "NODE_RANK": os.environ["GROUP_RANK"],
        "NPROC_PER_NODE": os.environ["LOCAL_WORLD_SIZE"],
        "MASTER_ADDR": os.environ["MASTER_ADDR"],
        "MASTER_PORT": str(port),
    }
    for_torchrun = {f"PET_{name}": value for name, value in place.items()}  # the defaults of its options
    return env | place | for_torchrun | asked


def for_command(env: dict[str, str]) -> dict[str, str]:
    """`env`, with unbuffered Python, and with this Python's own commands at the end of PATH."""
    path = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return {"PYTHONUNBUFFERED": "1"} | env | {"PATH": path}


@contextmanager
def no_survivors() -> Iterator[None]:
    """Kill whatever the block leaves running, such as a daemon in a session of its own."""
    processes.adopt_orphans()
    earlier = processes.descendants()
    try:
        yield
    finally:
        processes.kill_descendants(earlier)


@contextmanager
def rendezvous(rank: Rank) -> Iterator[int]:
    """The port of an empty store on rank 0. The job's own store still holds the keys of its groups."""
    store = _serve() if rank.index == 0 else None
    yield rank.broadcast(store.port if store else None)
    rank.gather(None)  # other ranks' scripts may need the store after rank 0's has ended


@contextmanager
def free_port(rank: Rank) -> Iterator[int]:
    """A port on rank 0's node, for a program that serves its own rendezvous."""
    port = None
    if rank.index == 0:
        with _listen()[0] as listener:
            port = listener.getsockname()[1]
    yield rank.broadcast(port)
    rank.gather(None)


def _listen() -> tuple[socket.socket, str]:
    """Listen on the job's own address, if this node has it. By itself, a store takes every interface."""
    address = os.environ["MASTER_ADDR"]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, 0), family=family), address
    except OSError:
        return socket.create_server(("", 0), family=family), "localhost"


def _serve() -> TCPStore:
    listener, address = _listen()
    port = listener.getsockname()[1]
    return TCPStore(
        address,
        port,
        is_master=True,
        timeout=timedelta(seconds=60),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def run(path: str, args: list[str], directory: str, env: dict[str, str]) -> int:
    """Run a Python script, or a module given as `-mNAME`, and return its exit code."""
    return run_command([sys.executable, "-u", path, *args], directory, env)


def run_command(command: list[str], directory: str, env: dict[str, str]) -> int:
    """Run a program, and return its exit code.

    The output goes where this rank's does, and the program's process group ends with it.
    """
    guard = [sys.executable, "-I", "-S", "-c", _GUARD]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader:
        return subprocess.call(
            command, stdin=subprocess.DEVNULL, cwd=directory, env=env, process_group=leader.pid
        )
