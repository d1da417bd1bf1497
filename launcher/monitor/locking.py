"""The lock that lets one launcher at a time work in a folder."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from results.store.folder import FolderError, SweepFolder
from results.store.records import Ending, JobKind, Status
from results.store.state import read_state


class Busy(FolderError):
    """Another launcher drives the folder."""


class Cancelled(Exception):
    """`cancel` has asked this launcher to let go of the folder."""


@contextmanager
def lock(folder: SweepFolder, patience_s: float = 3) -> Iterator[None]:
    """Hold the folder's lock. The kernel drops it however its holder ends, so none is ever stale.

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
    """Cancel the points that an earlier launcher left running: their ranks ended with it. Needs the lock."""
    owners = folder.owners()
    for point in folder.plan.points:
        batch = point.id in owners and owners[point.id][0].kind == JobKind.BATCH
        if not batch and read_state(folder, point).status == Status.RUNNING:
            folder.write_ending(point.id, Ending(Status.CANCELLED, "its launcher ended while it ran"))
