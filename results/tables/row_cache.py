"""This module keeps data that was computed from a sweep folder, until any file in the folder changes."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from results.store.files import atomically
from results.store.folder import SweepFolder

FILE = ".rows"

# File times advance in ticks, so a file this young could change again and keep its time.
_SETTLING_S = 2

_Stamp = tuple[str, int, int, int, int]  # a file's path, inode, size, and times of modification and change


def read(folder: SweepFolder) -> Any:
    """Return the folder's cached data, or None if there is none or the folder has changed since."""
    with suppress(OSError, ValueError, TypeError, KeyError, zlib.error):  # zlib's checksum detects damage
        stored = json.loads(zlib.decompress((folder.path / FILE).read_bytes()))
        if stored["key"] == _key(_stamps(folder)):
            return folder.secrets.mask(stored["data"])
    return None


def fill(folder: SweepFolder, compute: Callable[[], Any], is_lasting: Callable[[Any], bool]) -> Any:
    """Return the result of `compute`, which must be plain JSON, and cache it if `is_lasting` accepts it."""
    # The files are listed first, so that a change while they are read invalidates the cache.
    now = time.time()
    stamps = []
    with suppress(OSError):  # a file was replaced meanwhile, or a directory is unreadable
        if folder.plan_file.is_file():  # any other directory may be huge
            stamps = _stamps(folder)
    data = compute()
    if stamps and is_lasting(data) and max(stamp[-1] for stamp in stamps) / 1e9 < now - _SETTLING_S:
        text = json.dumps({"key": _key(stamps), "data": data})
        with suppress(OSError), atomically(folder.path / FILE) as scratch:  # the folder may be read-only
            scratch.write_bytes(zlib.compress(text.encode(), 1))
    return data


def _stamps(folder: SweepFolder) -> list[_Stamp]:
    return sorted(_walk(os.path.realpath(folder.path), 0))


def _walk(directory: str, depth: int) -> Iterator[_Stamp]:
    """Yield the stamp of everything under a directory, except for the cache file and its scratch copies."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if depth == 0 and entry.name.startswith((FILE, f".{FILE}")):
                continue
            try:
                stat = entry.stat()
            except FileNotFoundError:  # a link to nothing
                continue
            yield entry.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            # Within a point's directory, a program may have left a link to a whole data set.
            if entry.is_dir(follow_symlinks=depth < 2):
                yield from _walk(entry.path, depth + 1)


def _key(stamps: list[_Stamp]) -> str:
    return hashlib.sha256(json.dumps([_version(), stamps]).encode()).hexdigest()


@cache
def _version() -> str:
    """Return a digest of the sources that build rows, since another version may build other rows."""
    package = Path(__file__).parents[1]
    sources = [path for pattern in ("*.py", "store/*.py", "tables/*.py") for path in package.glob(pattern)]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()
