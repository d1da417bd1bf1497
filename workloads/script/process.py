"""This module starts a program with a fresh rendezvous, and ends all its processes after the run."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
from torch.distributed import TCPStore

from workloads.base import Rank
from workloads.runtime import processes
from workloads.script import shared_log
from workloads.script.errors import ScriptError
from workloads.script.watcher import ProcessWatcher

# This process kills the program's group when its input closes, which happens however the rank ends.
_GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"


@dataclass(frozen=True)
class Command:
    words: list[str]
    directory: str
    env: dict[str, str]
    ranks: int  # how many ranks the program should run on this node
    world_size: int
    is_labelled: bool  # whether each line of its output should name the process that wrote it
    background_wait_s: float  # for the processes that it leaves running


@dataclass(frozen=True)
class Exit:
    code: int
    wall_s: float
    watcher: ProcessWatcher
    killed: list[str]  # the commands that it left running for too long


def run(command: Command) -> Exit:
    """Run a program to its end, with its output in this rank's log."""
    processes.adopt_orphans()
    earlier = processes.descendants()
    guard = [sys.executable, "-I", "-S", "-c", _GUARD]
    try:
        with subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader:
            spare = [*earlier, psutil.Process(leader.pid)]
            watcher = ProcessWatcher(command.ranks, command.world_size, spare)
            with shared_log.labelled_output(watcher) if command.is_labelled else nullcontext() as output:
                start = time.perf_counter()
                program = _start(command, output, leader.pid)
                with watcher.watching(stop=lambda: os.killpg(leader.pid, signal.SIGKILL)):
                    code = program.wait()
                    wall_s = time.perf_counter() - start
                killed = [] if code else _await_background(command.background_wait_s, spare)
                return Exit(code, wall_s, watcher, killed)
    finally:
        processes.kill_descendants(earlier)  # such as a daemon that left the process group


def _start(command: Command, output: int | None, group: int) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.words,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=command.directory,
            env=command.env,
            process_group=group,
        )
    except OSError as error:
        raise ScriptError(
            f"workload.command: {command.words[0]} cannot be started: {error.strerror}"
        ) from None


def _await_background(wait_s: float, spare: list[psutil.Process]) -> list[str]:
    """Wait for the processes that a program left running, and return the names of those that still run."""
    deadline = time.monotonic() + wait_s
    while left := _running(spare):
        remaining_s = deadline - time.monotonic()
        if remaining_s <= 0:
            break
        psutil.wait_procs(left, min(remaining_s, 1))
    names = []
    for process in left:
        with suppress(psutil.Error):
            program, *args = process.cmdline() or [process.name()]
            names.append(" ".join([Path(program).name, *args])[:60])
    return names


def _running(spare: list[psutil.Process]) -> list[psutil.Process]:
    running = []
    for process in processes.descendants():
        with suppress(psutil.Error):
            if process not in spare and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


@contextmanager
def rendezvous(rank: Rank) -> Iterator[int]:
    """Serve an empty store on rank 0, and yield its port. The job's store is in use by the ranks' groups."""
    store = _serve() if rank.index == 0 else None
    yield rank.broadcast(store.port if store else None)
    rank.gather(None)  # other ranks' scripts may need the store after rank 0's has ended


@contextmanager
def free_port(rank: Rank) -> Iterator[int]:
    """Yield a free port on rank 0's node, for a program that serves the rendezvous itself."""
    port = None
    if rank.index == 0:
        with _listen()[0] as listener:
            port = listener.getsockname()[1]
    yield rank.broadcast(port)
    rank.gather(None)


def _listen() -> tuple[socket.socket, str]:
    """Listen on the job's address, if this node has it. Left alone, a store listens on every interface."""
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
