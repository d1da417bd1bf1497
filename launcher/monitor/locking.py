"""This module provides the lock that lets only one launcher at a time work in a sweep folder."""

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
    """Another launcher holds the folder's lock."""


class NoLocks(OSError):
    """The folder's file system has no file locks, which is common on Lustre."""


class Cancelled(Exception):
    """The `cancel` verb has asked this launcher to stop and release the folder."""


@contextmanager
def lock(folder: SweepFolder, timeout_s: float = 3, strict: bool = False) -> Iterator[None]:
    """Hold the folder's lock, or raise `Busy`. The kernel releases the lock however its holder ends.

    The default timeout outlasts a `status`, which holds the lock for a moment. On a file system without
    locks, `strict` raises `NoLocks`. Without `strict`, the holder's name in the file serves as the lock
    there.
    """
    descriptor = os.open(folder.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + timeout_s
        while True:
            late = time.monotonic() >= deadline
            if _try_lock(descriptor, strict, waited=late):
                break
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
            if holder[2] == socket.gethostname():
                return not psutil.pid_exists(int(holder[1]))
            return waited  # a holder on another machine may have died, and must not block the folder for ever
    return True


def settle_attached(folder: SweepFolder) -> None:
    """Mark as cancelled the running points that no batch job of this folder runs. This needs the lock.

    Their ranks ended with an earlier launcher, or write to the folder that this one was copied from.
    """
    owners = {point: job for point, (job, _) in folder.owners().items()}
    batches = {job.name for job in copies.jobs_writing_here(folder) if job.kind == JobKind.BATCH}
    for point in folder.plan.points:
        job = owners.get(point.id)
        in_batch = job is not None and job.name in batches
        if not in_batch and read_state(folder, point).status == Status.RUNNING:
            reason = "its launcher ended while it ran"
            if job and copies.started_elsewhere(folder, job):
                reason = f"it was running in {job.folder} when that was copied or moved here"
            folder.write_ending(point.id, Ending(Status.CANCELLED, reason))
