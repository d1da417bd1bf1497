"""This module finds the figures that a program prints in one run. It reads the log a block at a time."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from results.store.records import plain_text
from workloads.runtime import logs
from workloads.script.figures import Series
from workloads.script.quantities import Value
from workloads.script.spec import ScriptSpec

_BLOCK = 2**20  # characters
_OVERLAP = 2**14  # the longest match that is sure to be found where two blocks meet
_BEFORE, _AFTER = 200, 60  # how much of its line is read around a figure
_TAIL_BYTES = 2**17
# The label that shardsweep adds, then that of `torchrun --tee`, of `mpirun --tag-output` or of the program.
_LABELS = re.compile(r"(?P<ours>\[pid (?P<pid>\d+)\] )?(?:\[(?:default|rank ?|\d+,)(?P<rank>\d+)\])?", re.I)
_PID_LABEL = re.compile(r"^\[pid \d+\] ", re.MULTILINE)


class Writer(NamedTuple):
    """A Writer identifies the process that printed a line, as far as the line's labels tell."""

    pid: int | None = None
    rank: int | None = None


class Log:
    """A Log reads the part of a rank's log that one run adds. Create it before that run starts."""

    def __init__(self, path: Path) -> None:
        logs.flush()
        self.path = path
        self._start = path.stat().st_size

    def series(self, keys: ScriptSpec) -> dict[str, Series]:
        """Return what the patterns match, by column."""
        scan = _Scan(keys)
        for block in self._blocks() if keys.patterns else ():
            scan.feed(block if keys.per_rank else _PID_LABEL.sub("", block))
        return scan.finish()

    def series_by_writer(self, keys: ScriptSpec) -> dict[Writer, dict[str, Series]]:
        """Return what the patterns match, by writer and column, for ranks that share one log."""
        scans: dict[Writer, _Scan] = defaultdict(lambda: _Scan(keys))
        for block in self._blocks() if keys.patterns else ():
            for writer, text in _by_writer(block).items():
                scans[writer].feed(text)
        return {writer: scan.finish() for writer, scan in scans.items()}

    def tail(self) -> str:
        return _PID_LABEL.sub("", "".join(self._blocks(_TAIL_BYTES)))

    def _blocks(self, last_bytes: int | None = None) -> Iterator[str]:
        """Yield the run's output as blocks of whole lines. Each redrawing of a progress bar is a line."""
        logs.flush()
        with self.path.open("rb") as file:
            file.seek(max(self._start, self.path.stat().st_size - last_bytes if last_bytes else 0))
            text = io.TextIOWrapper(file, "utf-8", "replace")
            while block := text.read(_BLOCK):
                yield plain_text(block + text.readline(_BLOCK))


def _by_writer(block: str) -> dict[Writer, str]:
    lines: dict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for line in block.splitlines(keepends=True):
        if labels := _LABELS.match(line):
            lines[labels.group("pid", "rank")].append(line.removeprefix(labels["ours"] or ""))
    texts = {}
    for (pid, rank), printed in lines.items():
        writer = Writer(int(pid) if pid else None, int(rank) if rank else None)
        texts[writer] = "".join(printed)
    return texts


class _Scan:
    """A _Scan matches the patterns against one writer's text, as that text arrives."""

    def __init__(self, keys: ScriptSpec) -> None:
        self._patterns = {column: re.compile(text, re.MULTILINE) for column, text in keys.patterns.items()}
        self._series = {column: Series(column, keys) for column in keys.patterns}
        self._positions = dict.fromkeys(keys.patterns, 0)
        self._text = ""

    def feed(self, text: str) -> None:
        self._text += text
        limit = len(self._text) - _OVERLAP
        if limit > _OVERLAP:
            self._match(limit)
            dropped = limit - _BEFORE
            self._text = self._text[dropped:]
            self._positions = {column: max(at, limit) - dropped for column, at in self._positions.items()}

    def finish(self) -> dict[str, Series]:
        self._match(len(self._text))
        return {column: series for column, series in self._series.items() if series.count}

    def _match(self, limit: int) -> None:
        """Read the matches that start before `limit`."""
        for column, pattern in self._patterns.items():
            series = self._series[column]
            found = pattern.finditer(self._text, self._positions[column])
            matches = [match for match in found if match.start() < limit and match[pattern.groups]]
            # The last two show whether there were several.
            for match in matches[-2:] if series.keeps_last else matches:
                series.add(_read(series, match))
                self._positions[column] = match.end()


def _read(series: Series, match: re.Match[str]) -> Value:
    """Read the value in a match's group, with the digits and the unit that stand around it.

    A separator that the pattern itself spells out, such as the comma in a CSV line, ends the number.
    """
    text, pattern = match.string, match.re.pattern
    start, end = match.span(match.re.groups)
    before = text[max(0, start - _BEFORE) : start].rpartition("\n")[2]
    after = text[end : end + _AFTER].partition("\n")[0]
    if re.search(r"\d[,.:_]$", before) and f"{before[-1]}(" in pattern:
        before = ""
    if after.startswith((",", ":", "_")) and re.search(rf"\){after[0]}(?!$| |\\s)", pattern):
        after = ""
    if after[:1].isalpha() and f"){after[0]}" in pattern and not series.reader.unit:
        after = ""  # `(\d+)M` asks for the millions
    return series.reader.text(before + text[start:end] + after, len(before), len(before) + end - start)
