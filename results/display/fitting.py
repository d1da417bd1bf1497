"""This module fits text and tables into the width of a terminal or a log file."""

import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from results.store.records import one_line

WIDTH = 100

_GAP = 2  # between two columns
_LABEL_WIDTH = 24
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=([mµ]?s|[kMGd]?B)\b)")
_NO_BREAK = "\N{NO-BREAK SPACE}"

Cells = dict[str, str]  # the text of one row, by heading


def wrapped(text: str, first: str = "", rest: str = "  ", width: int = WIDTH) -> str:
    """Break text into lines, of which the first starts with `first` and the others with `rest`.

    A path or the name of a point is never broken, so that it can be copied. A number keeps its unit.
    """
    lines = textwrap.fill(
        _SPACE_BEFORE_UNIT.sub(_NO_BREAK, text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_NO_BREAK, " ")


def filled(rows: Sequence[Cells]) -> list[str]:
    """Return the headings of the columns that are not empty in every row."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    return [heading for heading in headings if any(row.get(heading) for row in rows)]


@dataclass(frozen=True)
class Fitter:
    """A Fitter narrows a table until it fits a width, or else splits it into several that do."""

    width: int
    settings: Collection[str] = ()  # the headings of swept keys, whose names and values may be shortened
    spare: Sequence[str] = ()  # the headings that may be dropped, in this order
    detachable: Collection[str] = ()  # the headings that move to a second table together

    def tables(self, table: Sequence[Cells]) -> list[Sequence[Cells]]:
        """Return the table, or its parts. Each part starts with the first column, which names the rows."""
        if narrowed := self._narrowed(table):
            return [narrowed]
        name, *others = filled(table)
        detached = [heading for heading in others if heading in self.detachable]
        kept = [heading for heading in others if heading not in detached]
        if not (detached and kept):
            return self._split(table)

        settings = [heading for heading in kept if heading in self.settings]
        rows = [row for row in table if any(map(row.get, detached))]
        with_settings = self._narrowed(_select(rows, [name, *settings, *detached]))
        second = [with_settings] if with_settings else self._split(_select(rows, [name, *detached]))
        return [*self.tables(_select(table, [name, *kept])), *second]

    def _narrowed(self, table: Sequence[Cells]) -> Sequence[Cells] | None:
        """Return the most detailed version of the table that fits, or None if none does."""
        return next(filter(self._fits, self._versions(table)), None)

    def _versions(self, table: Sequence[Cells]) -> Iterator[Sequence[Cells]]:
        """Yield the table, and then ever narrower versions of it."""
        yield table
        table = [self._shortened(row) for row in table]
        yield table
        for heading in self.spare:
            table = [row | {heading: ""} for row in table]
            yield table

    def _shortened(self, row: Cells) -> Cells:
        cells = {}
        for heading, text in row.items():
            if heading in self.settings:
                short = heading.removeprefix("workload.").removesuffix(".name")
                cells[heading if short in row else short] = one_line(text, _LABEL_WIDTH)
            else:
                cells[heading] = text
        return cells

    def _split(self, table: Sequence[Cells]) -> list[Sequence[Cells]]:
        """Split the narrowest version of a table into parts, each with as many columns as fit."""
        *_, table = self._versions(table)
        name, *others = filled(table)
        parts: list[list[str]] = [[]]
        for heading in others:
            if parts[-1] and not self._fits(_select(table, [name, *parts[-1], heading])):
                parts.append([])
            parts[-1].append(heading)
        tables: list[Sequence[Cells]] = [_select(table, [name, *parts[0]])]
        for part in parts[1:]:
            rows = [row for row in table if any(map(row.get, part))]
            tables.append(_select(rows, [name, *part]))
        return tables

    def _fits(self, table: Sequence[Cells]) -> bool:
        total = -_GAP
        for heading in filled(table):
            texts = {heading, *(row.get(heading, "") for row in table)}
            total += _GAP + max(map(cell_len, texts))
        return total <= self.width


def _select(table: Sequence[Cells], headings: Sequence[str]) -> list[Cells]:
    return [{heading: row.get(heading, "") for heading in headings} for row in table]
