"""This module fingerprints the data files that a program is given, except those that the program writes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from results.store.code import combined
from workloads.runtime import contents

_MOST_FILES = 200  # a larger folder is a data set, which would take too long to read
_CHANGING = (Path("/proc"), Path("/sys"), Path("/dev"))

_Stamp = list[tuple[str, int, int]]  # the name, size and time of change of each file


class Inputs:
    """Inputs tracks the input files of a point's runs. Only a rank with `reads` set takes their digests."""

    def __init__(self, sweep: Path, reads: bool) -> None:
        self._sweep, self._reads = sweep.resolve(), reads
        self._paths: dict[str, Path] = {}
        self._stamps: dict[str, _Stamp] = {}
        self._digests: list[dict[str, str]] = []
        self._outputs: set[str] = set()

    def before_run(self, named: Mapping[str, Path]) -> None:
        """Note the state of the files that the program is about to be given."""
        if self._digests:  # a file that has appeared since the first run was written by the program
            named = {name: path for name, path in named.items() if name in self._paths}
        digests = {}
        for name, path in named.items():
            if name in self._outputs or not self._may_be_input(path.resolve()):
                continue
            stamp = _stamp(path)
            if 0 < len(stamp) <= _MOST_FILES and stamp != self._stamps.get(name):
                self._paths[name] = path
                self._stamps[name] = stamp
                digests[name] = contents.digest(path) if self._reads else ""
        self._digests.append(digests)

    def changed(self) -> list[str]:
        """Name the files that have changed since `before_run`, as this node sees them."""
        return [name for name, path in self._paths.items() if _stamp(path) != self._stamps[name]]

    def exclude(self, written: Iterable[str]) -> None:
        self._outputs.update(written)

    def digests(self) -> dict[str, str]:
        found = combined(self._digests) if self._reads else {}
        return {name: digest for name, digest in found.items() if name not in self._outputs}

    def _may_be_input(self, path: Path) -> bool:
        holds_sweep = self._sweep.is_relative_to(path)
        return not holds_sweep and not any(map(path.is_relative_to, (self._sweep, *_CHANGING)))


def _stamp(path: Path) -> _Stamp:
    stamp = []
    for file in islice(_files(path), _MOST_FILES + 1):
        with suppress(OSError):
            stat = file.stat()
            stamp.append((str(file), stat.st_size, stat.st_mtime_ns))
    return sorted(stamp)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, _, names in os.walk(path, followlinks=True):
        yield from (Path(folder, name) for name in names)
