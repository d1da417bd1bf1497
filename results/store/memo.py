"""This module caches the figures that are computed from a sweep's outputs and pictures.

A figure is computed again when its files change, and is kept when they are deleted.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from results.store.files import atomically

T = TypeVar("T")


class Memo:
    """A Memo is the cache of one sweep folder. Changes reach its file only when `save` is called."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._entries = _read(file)  # by name: the stamps of the files, and the figure
        self._changed = False

    def get(self, name: str, files: Iterable[str | Path], compute: Callable[[], T]) -> T:
        """Return the cached figure `name`, and call `compute` for it if any of `files` has changed.

        `compute` must return plain JSON that depends only on the name and on those files. An empty
        figure is not cached, because it may come from a passing read error.
        """
        stamps, figure = self._entries.get(name, (None, None))
        try:
            stats = [os.stat(file) for file in files]  # noqa: PTH116
        except FileNotFoundError:
            return compute() if stamps is None else figure
        except (OSError, ValueError):
            return compute()
        now = [[stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
        if now != stamps:
            figure = compute()
            if figure:
                self._entries[name] = (now, figure)
                self._changed = True
            elif stamps is not None:
                del self._entries[name]
                self._changed = True
        return figure

    def adopt(self, file: Path) -> None:
        """Take over the figures of another folder, whose points have been copied into this one."""
        self._entries = _read(file) | self._entries
        self._changed = True

    def save(self) -> None:
        if self._changed:
            with suppress(OSError), atomically(self._file) as scratch:
                scratch.write_bytes(zlib.compress(json.dumps({"entries": self._entries}).encode(), 1))
            self._changed = False


def _read(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, zlib.error):  # zlib's checksum detects a damaged file
        return dict(json.loads(zlib.decompress(file.read_bytes()))["entries"])
    return {}
