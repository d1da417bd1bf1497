"""Reads files that other machines write, so that NFS shows them as they are now."""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_STALE_WAITS_S = (0.01, 0.1, 0.5, 2)


def exists(path: str | Path) -> bool:
    """Whether a path exists. Unlike `stat`, opening makes NFS look again, also for a directory's files."""
    try:
        os.close(_retry_if_stale(lambda: os.open(path, os.O_RDONLY)))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_bytes(path: str | Path) -> bytes:
    def read() -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    return _retry_if_stale(read)


def _retry_if_stale(read: Callable[[], T]) -> T:
    """NFS reports a stale handle when another machine replaces a file just as it is read."""
    for wait_s in _STALE_WAITS_S:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(wait_s)
    return read()
