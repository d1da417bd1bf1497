"""The lock that lets one launcher at a time work in a folder."""

import fcntl
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from results.store import copies
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import Ending, JobKind, Status
from results.store.state import read_state


class Busy(FolderError):
    """Another launcher drives the folder."""


class NoLocks(OSError):
    """The folder's file system has no locks, as Lustre may be mounted."""


class Cancelled(Exception):
    """`cancel` has asked this launcher to let go of the folder."""


@contextmanager
def lock(folder: SweepFolder, timeout_s: float = 3, strict: bool = False) -> Iterator[None]:
    """Hold the folder's lock. The kernel drops it however its holder ends, so none is ever stale.

    The patience outlasts a `status`, which holds it for a moment. A sweep must also run where there are
    no locks. There `strict` raises `NoLocks`; without it, the holder's name in the file stands for the lock.
    """
    descriptor = os.open(folder.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + timeout_s
        while not _try_lock(descriptor, strict, waited=(late := time.monotonic() >= deadline)):
            if late:
                raise Busy(f"another launcher ({_holder(descriptor) or 'starting'}) is driving {folder.path}")
            time.sleep(0.1)
        folder.cancel_request.unlink(missing_ok=True)  # it was meant for an earlier holder
        os.ftruncate(descriptor, 0)
        with suppress(OSError):  # a full disk
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        try:
            folder.locked = True
            yield
        finally:
            folder.locked = False
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


def is_locked(folder: SweepFolder) -> bool:
    """Return whether another process holds the folder's lock. Without file locks, the answer is False."""
    try:
        with folder.lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _holder(descriptor: int) -> str:
    return os.pread(descriptor, 200, 0).decode(errors="replace")


def _try_lock(descriptor: int, strict: bool, waited: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if strict:
            raise NoLocks(error.errno, error.strerror) from None
        if holder := re.fullmatch(r"process (\d+) on (.*)", _holder(descriptor)):
            # One on another machine may have died, and could then never be replaced.
            return not psutil.pid_exists(int(holder[1])) if holder[2] == socket.gethostname() else waited
    return True


def settle_attached(folder: SweepFolder) -> None:
    """Cancel the running points that have none of this folder's batch jobs. Needs the lock.

    Their ranks ended with an earlier launcher, or write to the folder that this is a copy of.
    """
    owners = {point: job for point, (job, _) in folder.owners().items()}
    batches = {job.name for job in copies.jobs_writing_here(folder) if job.kind == JobKind.BATCH}
    for point in folder.plan.points:
        job = owners.get(point.id)
        if not (job and job.name in batches) and read_state(folder, point).status == Status.RUNNING:
            reason = "its launcher ended while it ran"
            if job and copies.started_elsewhere(folder, job):
                reason = f"it was running in {job.folder} when that was copied or moved here"
            folder.write_ending(point.id, Ending(Status.CANCELLED, reason))
