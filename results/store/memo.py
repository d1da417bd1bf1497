"""Remembers figures that took long to compute from a sweep's files, for as long as those stay the same."""

import json
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from results.store.folder import atomically

T = TypeVar("T")

_WORTH_SAVING = 200  # figures


class Memo:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._stored: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        with suppress(OSError, ValueError, zlib.error):  # zlib's checksum tells a damaged one
            self._stored = json.loads(zlib.decompress(file.read_bytes()))

    def get(self, name: str, files: Iterable[str | Path], compute: Callable[[], T]) -> T:
        """The result of `compute`, which is plain JSON, and depends only on `name` and these files."""
        try:
            stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, files)]
        except (OSError, ValueError):
            return compute()
        key = f"{name} {stamps}"
        figure: T = self._stored[key] if key in self._stored else compute()
        self._used[key] = figure
        return figure

    def save(self) -> None:
        if len(self._used) >= _WORTH_SAVING and self._used.keys() != self._stored.keys():
            with suppress(OSError), atomically(self._file) as scratch:
                scratch.write_bytes(zlib.compress(json.dumps(self._used).encode(), 1))
            self._stored = dict(self._used)
