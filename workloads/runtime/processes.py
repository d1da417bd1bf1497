"""This module finds, watches and ends this process's descendants, such as ranks and their scripts."""

import ctypes
import re
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_S = 30  # a process may take a while to give its GPU back


def adopt_orphans() -> None:
    """Make this process the parent of its orphaned descendants, so that `end_descendants` finds them."""
    with suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


@contextmanager
def watched_by(watch: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `watch` in a thread for the length of the block. It must return once its event is set."""
    done = threading.Event()
    thread = threading.Thread(target=watch, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def end_descendants(sent: signal.Signals, wait_s: float, spare: Collection[psutil.Process] = ()) -> bool:
    """Signal all descendants but `spare`. Return True if there were any and all ended within `wait_s`."""
    targets = [process for process in descendants() if process not in spare]
    for process in targets:
        with suppress(psutil.Error):
            process.send_signal(sent)
    _, alive = psutil.wait_procs(targets, wait_s)
    return bool(targets) and not alive


def kill_descendants(spare: Collection[psutil.Process] = ()) -> None:
    while end_descendants(signal.SIGKILL, _KILL_WAIT_S, spare):
        pass  # one of them may have forked meanwhile


def signal_name(number: int) -> str:
    """Return a name such as `SIGKILL`, or `signal 40` for a signal that has no name."""
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def oom_kills(root: Path = Path("/")) -> int:
    """Return how many processes of this cgroup the kernel has killed for memory, or 0 if it is unknown."""
    for group, is_version_1 in _memory_cgroups(root):
        with suppress(OSError):
            events = (group / ("memory.oom_control" if is_version_1 else "memory.events")).read_text()
            if found := re.search(r"^oom_kill (\d+)", events, re.M):
                return int(found[1])
    return 0


def free_host_bytes(root: Path = Path("/")) -> int:
    """Return how much more memory this process can take, on the machine and within its cgroups' limits."""
    free = [psutil.virtual_memory().available]
    for group, is_version_1 in _memory_cgroups(root):
        with suppress(OSError, ValueError):  # a group without a limit says "max"
            limit = int((group / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).read_text())
            counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            # The rest of a group's usage is the page cache, which gives way.
            held = ("total_rss", "total_shmem") if is_version_1 else ("anon", "shmem")
            free.append(limit - sum(int(counts.get(name, 0)) for name in held))
    return max(min(free), 0)


def private_bytes() -> int:
    """Return the memory that this process holds, other than mapped files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of this process's memory cgroup and those above it, and whether each is of version 1.

    A container may see its own group as the root, and a leaf may have no memory controller.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                leaf = Path(group.lstrip("/"))
                for directory in (leaf, *leaf.parents):
                    yield root / "sys/fs/cgroup" / controllers / directory, bool(controllers)
