"""This module reads and writes a sweep's files safely, also on NFS and on a disk that fills up."""

import errno
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from results.errors import ShardsweepError
from results.store import validation
from results.store.records import FORMAT, one_line

T = TypeVar("T")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_STALE_HANDLE_WAITS_S = (0.01, 0.1, 0.5, 2)


class FolderError(ShardsweepError):
    """A sweep folder, or a file in it, cannot be used. The message says why."""


class _Versioned(msgspec.Struct):
    format: int


def exists(path: str | Path) -> bool:
    """Return whether a path exists. This opens it, because NFS may answer `stat` from an outdated cache."""
    try:
        os.close(_retry_on_stale_handle(lambda: os.open(path, os.O_RDONLY)))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_json(path: str | Path) -> dict[str, Any] | None:
    """Return the contents of a sweep's JSON file, or None if the file does not exist."""

    def read_bytes() -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    try:
        # msgspec's parser refuses the NaN that a column may hold.
        data = json.loads(_retry_on_stale_handle(read_bytes))
        version = msgspec.convert(data, _Versioned).format
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FolderError(f"{path} cannot be read: {error.strerror}") from None
    except validation.INVALID:
        raise FolderError(f"{path} is damaged or cut short") from None
    if version > FORMAT:
        raise FolderError(
            f"{path} has format {version}, and this shardsweep reads up to {FORMAT}; upgrade it"
        )
    return cast(dict[str, Any], data)


def _retry_on_stale_handle(read: Callable[[], T]) -> T:
    """Call `read` until NFS stops reporting ESTALE, which it does when another machine replaces the file."""
    for wait_s in _STALE_HANDLE_WAITS_S:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(wait_s)
    return read()


@contextmanager
def reading(path: str | Path, part: str = "") -> Iterator[None]:
    """Turn a validation error in the block into a `FolderError` that names the file."""
    try:
        yield
    except validation.INVALID as error:
        raise FolderError(f"{path} is damaged: {one_line(f'{part}{error}', 200)}") from None


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and rename it to `path` if the block succeeds. The directory must exist."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any], indent: int | None = 1) -> None:
    """Write a JSON file atomically, with the number of the folder's format in it."""
    with atomically(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT} | data, indent=indent) + "\n", encoding="utf-8")


class DiskReserve:
    """A DiskReserve is a file that holds back disk space, so that a sweep can still record a full disk."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def hold(self, points: int) -> None:
        """Hold back enough space for the endings and the table of this many points."""
        with suppress(OSError), atomically(self.file) as scratch:
            scratch.write_bytes(os.urandom(2**18 + 2**10 * points))  # zeros might be compressed

    def release(self) -> None:
        self.file.unlink(missing_ok=True)

    def write(self, write: Callable[[], None]) -> None:
        """Call `write`. If the disk is full, release the reserve and call it again."""
        try:
            write()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.release()
            write()


def has_room(directory: Path) -> bool:
    """Return whether a small file can be written in the directory. Under a quota, only trying tells."""
    probe = directory / f".probe.{uuid.uuid4().hex[:8]}"
    try:
        probe.write_bytes(os.urandom(2**16))
    except OSError as error:
        return error.errno not in DISK_FULL
    finally:
        probe.unlink(missing_ok=True)
    return True
