"""One launcher to a folder, and what it owes to points whose job is gone."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from results.store.folder import FolderError, SweepFolder
from results.store.records import Ending, one_line
from results.store.state import read_state


class Busy(FolderError):
    """Another launcher drives the folder."""


class Cancelled(Exception):
    """`cancel` has asked this launcher to let go of the folder."""


@contextmanager
def lock(folder: SweepFolder, patience_s: float = 3) -> Iterator[None]:
    """The kernel drops the lock however its holder ends, so none is ever stale.

    The patience outlasts a `status`, which holds it for a moment.
    """
    descriptor = os.open(folder.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + patience_s
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace") or "starting"
                raise Busy(f"another launcher ({holder}) is driving {folder.path}")
            time.sleep(0.1)
        folder.cancel_request.unlink(missing_ok=True)  # it was meant for an earlier holder
        os.ftruncate(descriptor, 0)
        with suppress(OSError):  # a full disk
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        try:
            yield
        finally:
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Lustre may be mounted without locks, and a sweep must run there too
        pass
    return True


def settle_attached(folder: SweepFolder) -> None:
    """For the holder of the lock: ranks end with their launcher, so any that seem to run do not."""
    owners = folder.owners()
    for point in folder.plan.points:
        batch = point.id in owners and owners[point.id][0].kind == "batch"
        if not batch and read_state(folder, point).status == "running":
            folder.write_ending(point.id, Ending("cancelled", "its launcher ended while it ran"))


def failure_note(folder: SweepFolder, log: Path) -> str:
    """The end of a reason: the line of a job's log that is likeliest to say why it ended, and where it is."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2**13))
            lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    except OSError:
        return f"; it left no log, so check that its nodes can write to {folder.path}"
    # srun's closing lines say only that a task ended.
    causes = [line for line in lines if ": task" not in line and "Terminating StepId" not in line]
    errors = [line for line in causes if "error" in line.lower()]
    said = f": {one_line((errors or causes)[-1], 200)}" if causes else ""
    return f"{said}; see {log.relative_to(folder.path)}"
