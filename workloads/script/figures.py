"""The figures that a program reports in one run, in its log or in a metrics file."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from results.keys import flatten
from results.store.records import plain_text
from results.tables.rows import MACHINE_COLUMNS
from workloads.script.errors import ScriptError
from workloads.script.quantities import Value, read
from workloads.script.spec import Reduce, ScriptSpec, is_taken

Series = dict[str, list[Value]]  # by column, a value for each step

_READ_BY_TABLES = (*MACHINE_COLUMNS, "image")  # a pattern may fill these on purpose, but not a file by chance
_SPACE = re.compile(r"\s*")


def in_log(patterns: dict[str, str], output: str) -> Series:
    series: Series = defaultdict(list)
    for column, pattern in patterns.items():
        for match in re.finditer(pattern, output, re.MULTILINE):
            if text := match[match.re.groups]:
                end = match.end(match.re.groups)
                series[column].append(read(column, text, output[end : end + 20]))
    return series


class MetricsFile:
    """A JSON or JSON Lines file that a run is about to write, or add to. Made before that run starts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._before = self._state()

    def series(self) -> Series:
        """What the run wrote. A nested key's column has a dotted name, and a list holds a value a step."""
        series: Series = defaultdict(list)
        for record in self._records():
            for key, values in flatten(record).items():
                column = _column(key)
                for value in values if isinstance(values, list) else [values]:
                    if isinstance(value, bool):
                        series[column].append(Value(value))
                    elif isinstance(value, str | int | float):
                        series[column].append(read(column, _printable(str(value))))
        if not series:
            raise self._error("holds no figures")
        return series

    def _records(self) -> Iterator[dict[str, Any]]:
        text, decoder, at = self._new_text(), json.JSONDecoder(), 0
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            try:
                value, at = decoder.raw_decode(text, space.end())
            except (ValueError, RecursionError) as error:
                raise self._error(f"is cut short, or is not JSON: {error}") from None
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise self._error('must hold objects, such as {"loss": 0.5}')
                yield record

    def _new_text(self) -> str:
        if (state := self._state()) is None:
            raise self._error("was not written by the program")
        if state == self._before:
            raise self._error("is left from an earlier run: this one did not write it")
        earlier = self._before[1] if self._before else b""
        return (state[1].removeprefix(earlier) or state[1]).decode(errors="replace")

    def _state(self) -> tuple[int, bytes] | None:
        try:
            return self.path.stat().st_mtime_ns, self.path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None

    def _error(self, what: str) -> ScriptError:
        return ScriptError(f"workload.metrics: {self.path} {what}")


@cache
def _column(key: str) -> str:
    name = _printable(key)
    return f"program_{name}" if is_taken(name) or name in _READ_BY_TABLES else name


def _printable(text: str) -> str:
    return plain_text(text).encode(errors="replace").decode()  # JSON can spell half a character


def reduced(series: Series, keys: ScriptSpec) -> dict[str, Value]:
    """One value for each column, as `workload.reduce` asks."""
    return {column: _reduced(column, values, keys) for column, values in series.items()}


def _reduced(column: str, values: list[Value], keys: ScriptSpec) -> Value:
    if keys.reduce == Reduce.LAST or len(values) == 1:
        return values[-1]
    if words := [
        value for value in values[keys.skip_steps :] or values if isinstance(value.cell, str | bool)
    ]:
        return words[-1]
    numbers: list[Any] = [value.cell for value in values]
    if column == "peak_memory_bytes":
        return Value(max(one for one in numbers if not isinstance(one, str)), values[-1].has_unit)
    if len(values) <= keys.skip_steps:
        raise ScriptError(
            f"workload.skip_steps={keys.skip_steps} leaves none of {column}'s {len(values)} values"
        )
    return Value(statistics.median(numbers[keys.skip_steps :]), values[-1].has_unit)
