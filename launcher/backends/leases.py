"""This module leases the host's devices, so that the sweeps of all its users stay off each other's.

A lease is a lock on a file, so the kernel ends it however its holder ends.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from results.store.records import one_line

VARIABLE = "SHARDSWEEP_LEASES"
_DEFAULT = "/tmp/shardsweep-leases"  # not under TMPDIR, which differs between users
_RETRY_S = 0.2

Choose = Callable[[list[int]], list[int]]


def directory() -> Path:
    return Path(os.environ.get(VARIABLE) or _DEFAULT)


class Leases:
    """A Leases object holds one sweep's leases until it is closed. A device is an index into `names`."""

    def __init__(self, names: Sequence[str], sweep: Path) -> None:
        """Open the lease files of these devices. Raise `OSError` if they cannot be used."""
        self._holder = f"{psutil.Process().username()}'s sweep {sweep} (process {os.getpid()})"
        with ExitStack() as stack:
            self._turn, *self._files = (stack.enter_context(_opened(name)) for name in ("turn", *names))
            self._open = stack.pop_all()

    def close(self) -> None:
        self._open.close()

    def take(self, least: int, choose: Choose, waiting: Callable[[list[str]], None]) -> list[int]:
        """Wait until `least` devices are free, and lease those of them that `choose` returns.

        Meanwhile `waiting` is called repeatedly with the current holders. No device is held during the wait,
        so sweeps cannot deadlock.
        """
        while True:
            holders = []
            if _lock(self._turn):  # or two sweeps that looked at once would each find a part free
                free = [index for index, file in enumerate(self._files) if _lock(file)]
                chosen = choose(free) if len(free) >= least else []
                holders = [_holder(file) for index, file in enumerate(self._files) if index not in free]
                for index in free:
                    if index in chosen:
                        self._sign(self._files[index])
                    else:
                        fcntl.flock(self._files[index], fcntl.LOCK_UN)
                fcntl.flock(self._turn, fcntl.LOCK_UN)
                if chosen:
                    return chosen
            waiting(list(dict.fromkeys(holders)))
            time.sleep(_RETRY_S)

    def _sign(self, file: int) -> None:
        with suppress(OSError):  # a full disk
            os.ftruncate(file, 0)
            os.pwrite(file, os.fsencode(self._holder), 0)


@contextmanager
def _opened(name: str) -> Iterator[int]:
    """Open a lease's file. A file or directory that must be created is writable by every user at once."""
    path = directory() / name
    flags = os.O_RDWR | os.O_NOFOLLOW
    umask = os.umask(0)
    try:
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # in a sticky directory, O_CREAT is refused on another user's file
            os.close(os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666))
    finally:
        os.umask(umask)
    file = os.open(path, flags)
    try:
        yield file
    finally:
        os.close(file)


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder(file: int) -> str:
    return one_line(os.pread(file, 2**12, 0).decode(errors="replace")) or "another sweep"
