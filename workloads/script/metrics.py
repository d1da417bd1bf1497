"""This module reads the figures that a program writes to a JSON or JSON Lines file in one run."""

import fcntl
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from results.store.records import plain_text
from workloads.script.columns import metric_column
from workloads.script.errors import ScriptError
from workloads.script.figures import Figures, Series, is_number, reduced
from workloads.script.quantities import Value
from workloads.script.spec import ScriptSpec

_NOT_SPACE = re.compile(r"\S")
_RANK_KEYS = ("rank", "global_rank", "local_rank")
_TAIL_BYTES = 4096
# White space that JSON ignores and no program writes. A run that appends leaves it, and one that rewrites
# the file does not, even if its first lines are the same.
_MARK = b" \t"


@contextmanager
def claimed(path: Path) -> Iterator["MetricsFile"]:
    """Lock a metrics file for one run, since another sweep's program may be about to write the same file."""
    with ExitStack() as held:
        with suppress(OSError):  # its folder may not exist yet, and a file system may have no locks
            lock = path.with_name(f".{path.name}.lock")
            try:
                fcntl.flock(held.enter_context(lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ScriptError(
                    f"workload.metrics: {path} is in use by another sweep; keep the file in ${{point_dir}}"
                ) from None
            held.callback(lock.unlink, missing_ok=True)
        yield MetricsFile(path)


class MetricsFile:
    """A MetricsFile is a file that a run will write or append to. Create it before that run starts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._before = self._marked() if path.exists() else (0, b"")
        except OSError as error:
            raise self._error(f"cannot be written: {error.strerror}") from None

    def figures(self, keys: ScriptSpec) -> list[Figures]:
        """Return what the run wrote, for each rank that its records name."""
        ranks: dict[int, dict[str, Series]] = defaultdict(dict)
        nulls: Counter[tuple[int, str]] = Counter()  # since each column's last value
        gaps: Counter[tuple[int, str]] = Counter()  # the most nulls that stood before one of its values
        for record in self._records():
            rank = next((record[key] for key in _RANK_KEYS if type(record.get(key)) is int), 0)
            for key, value in _leaves(record):
                column = _column(key)
                if column in keys.patterns:
                    continue
                if value is None:
                    nulls[rank, column] += 1
                    continue
                gaps[rank, column] = max(gaps[rank, column], nulls[rank, column])
                nulls[rank, column] = 0
                if column not in ranks[rank]:
                    ranks[rank][column] = Series(column, keys)
                series = ranks[rank][column]
                series.add(_value(series, value))
        if not nulls:
            raise self._error("holds no figures")
        # pandas writes null both for NaN and for a step that did not log the column. Final nulls are read
        # as NaN only if there are more of them than ever stood between two values.
        for rank, columns in ranks.items():
            for column, series in columns.items():
                if nulls[rank, column] > gaps[rank, column] and is_number(series.last.cell):
                    series.add(Value("nan"))
        return [reduced(ranks[rank]) for rank in sorted(ranks)]

    def _records(self) -> Iterator[dict[str, Any]]:
        text = self._new_text()
        decoder = json.JSONDecoder()
        position = 0
        while next_value := _NOT_SPACE.search(text, position):
            try:
                value, position = decoder.raw_decode(text, next_value.start())
            except (ValueError, RecursionError) as error:
                raise self._error(f"is cut short, or is not JSON: {error}") from None
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise self._error('must hold objects, such as {"loss": 0.5}')
                yield record

    def _new_text(self) -> str:
        """Return the text that this run appended, or the whole file if the run rewrote it."""
        size, tail = self._before
        try:
            with self.path.open("rb") as file:
                is_kept = tail and os.pread(file.fileno(), len(tail), size - len(tail)) == tail
                if is_kept and file.seek(size) == os.fstat(file.fileno()).st_size:
                    raise self._error("is left from an earlier run: this one did not write it")
                return io.TextIOWrapper(file, "utf-8-sig", "replace").read()
        except FileNotFoundError:
            raise self._error("was not written by the program") from None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None

    def _marked(self) -> tuple[int, bytes]:
        """Put the mark after the file's last record, and return the file's size and its last bytes."""
        with self.path.open("r+b", buffering=0) as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.readall()
            body = tail.rstrip()
            if body.endswith((b"}", b"]")) and not tail.startswith(_MARK, len(body)):
                tail = body + _MARK + tail[len(body) :]
                os.pwrite(file.fileno(), tail, start)
            return start + len(tail), tail

    def _error(self, what: str) -> ScriptError:
        return ScriptError(f"workload.metrics: {self.path} {what}")


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value in order, with its dotted key. A list's items count as successive steps."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, value


def _value(series: Series, value: str | float) -> Value:
    if isinstance(value, str):
        return series.reader.text(_printable(value))
    return Value(value) if isinstance(value, bool) else series.reader.number(value)


@cache
def _column(key: str) -> str:
    return metric_column(_printable(key))


def _printable(text: str) -> str:
    return plain_text(text).encode(errors="replace").decode()  # JSON may hold a lone surrogate
