"""The figures that a program prints in one run, read from its log a block at a time."""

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
# Our own label, and then that of `torchrun --tee`, of `mpirun --tag-output` or of the program.
_LABELS = re.compile(r"(?P<ours>\[pid (?P<pid>\d+)\] )?(?:\[(?:default|rank ?|\d+,)(?P<rank>\d+)\])?", re.I)
_OWN_LABEL = re.compile(r"^\[pid \d+\] ", re.MULTILINE)


class Writer(NamedTuple):
    """Who printed a line, as far as its labels tell."""

    pid: int | None = None
    rank: int | None = None


class Log:
    """The part of a rank's log that one run adds. Made before that run starts."""

    def __init__(self, path: Path) -> None:
        logs.flush()
        self.path, self._start = path, path.stat().st_size

    def series(self, keys: ScriptSpec) -> dict[str, Series]:
        """Return what the patterns match, by column."""
        scan = _Scan(keys)
        for block in self._blocks() if keys.patterns else ():
            scan.feed(block if keys.per_rank else _OWN_LABEL.sub("", block))
        return scan.finish()

    def series_by_writer(self, keys: ScriptSpec) -> dict[Writer, dict[str, Series]]:
        """As `series`, for ranks that share the log. The labels of their lines tell them apart."""
        scans: dict[Writer, _Scan] = defaultdict(lambda: _Scan(keys))
        for block in self._blocks() if keys.patterns else ():
            for writer, text in _by_writer(block).items():
                scans[writer].feed(text)
        return {writer: scan.finish() for writer, scan in scans.items()}

    def tail(self) -> str:
        return _OWN_LABEL.sub("", "".join(self._blocks(_TAIL_BYTES)))

    def _blocks(self, last_bytes: int | None = None) -> Iterator[str]:
        """Whole lines of plain text. Each redrawing of a progress bar is a line."""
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
    return {
        Writer(*(int(label) if label else None for label in labels)): "".join(texts)
        for labels, texts in lines.items()
    }


class _Scan:
    """Matches the patterns against one writer's text as it arrives."""

    def __init__(self, keys: ScriptSpec) -> None:
        self._patterns = {column: re.compile(text, re.MULTILINE) for column, text in keys.patterns.items()}
        self._series = {column: Series(column, keys) for column in keys.patterns}
        self._positions = dict.fromkeys(keys.patterns, 0)
        self._text = ""

    def feed(self, text: str) -> None:
        self._text += text
        if (limit := len(self._text) - _OVERLAP) > _OVERLAP:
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
            series, found = self._series[column], pattern.finditer(self._text, self._positions[column])
            matches = [match for match in found if match.start() < limit and match[pattern.groups]]
            # The last two show whether there were several.
            for match in matches[-2:] if series.keeps_last else matches:
                series.add(_read(series, match))
                self._positions[column] = match.end()


def _read(series: Series, match: re.Match[str]) -> Value:
    """Read a pattern's group with the text around it, up to any separator that the pattern itself spells."""
    text, pattern, (start, end) = match.string, match.re.pattern, match.span(match.re.groups)
    before = text[max(0, start - _BEFORE) : start].rpartition("\n")[2]
    after = text[end : end + _AFTER].partition("\n")[0]
    if re.search(r"\d[,.:_]$", before) and f"{before[-1]}(" in pattern:
        before = ""
    if after.startswith((",", ":", "_")) and re.search(rf"\){after[0]}(?!$| |\\s)", pattern):
        after = ""
    if after[:1].isalpha() and f"){after[0]}" in pattern and not series.reader.unit:
        after = ""  # `(\d+)M` asks for the millions
    return series.reader.text(before + text[start:end] + after, len(before), len(before) + end - start)
