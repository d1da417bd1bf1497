"""Remembers figures that took long to compute from a sweep's files, for as long as those stay the same."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from results.store.folder import atomically

T = TypeVar("T")

_WORTH_SAVING_S = 0.5


class Memo:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._figures: dict[str, Any] = {}
        self._used: set[str] = set()
        self._unsaved_s = 0.0  # what the figures that are not in the file took
        with suppress(OSError, ValueError, zlib.error):  # zlib's checksum tells a damaged one
            self._figures = json.loads(zlib.decompress(file.read_bytes()))

    def get(self, name: str, files: Iterable[str | Path], compute: Callable[[], T]) -> T:
        """The result of `compute`, which is plain JSON, and depends only on `name` and these files."""
        try:
            stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, files)]
        except (OSError, ValueError):
            return compute()
        key = f"{name} {stamps}"
        if key not in self._figures:
            start = time.perf_counter()
            self._figures[key] = compute()
            self._unsaved_s += time.perf_counter() - start
        self._used.add(key)
        figure: T = self._figures[key]
        return figure

    def save(self) -> None:
        if self._unsaved_s >= _WORTH_SAVING_S:
            used = {key: self._figures[key] for key in self._used}
            with suppress(OSError), atomically(self._file) as scratch:
                scratch.write_bytes(zlib.compress(json.dumps(used).encode(), 1))
            self._unsaved_s = 0.0
