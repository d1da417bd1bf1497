"""This module builds the report's table of all points, for the HTML page and for Markdown."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import pandas as pd

from results import units
from results.columns import Row
from results.display import columns
from results.display.fitting import filled
from results.display.views import view_of
from results.ranking.ranker import is_lossy
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import RANDOM_WEIGHTS, has_lossy_layout, number

DAGGER = "†"


@dataclass(frozen=True)
class Entry:
    text: str
    order: float | None = None  # the number to sort by; None sorts by the text


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[dict[str, Entry]]

    @property
    def footnote(self) -> str:
        entries = chain.from_iterable(row.values() for row in self.rows)
        marked = any(entry.text.endswith(DAGGER) for entry in entries)
        return f"{DAGGER} {RANDOM_WEIGHTS}" if marked else ""

    def numeric(self, heading: str) -> bool:
        return heading in self._numeric

    @cached_property
    def _numeric(self) -> set[str]:
        cells = chain.from_iterable(row.items() for row in self.rows)
        return {heading for heading, entry in cells if entry.order is not None}


def points_table(merge: Merge, most: int | None = None) -> Table:
    rows = [merge.rows[point] for point in merge.points][:most]
    view = view_of(merge)
    shown = [_widened(row, cells) for row, cells in zip(rows, view.table(merge)[:most], strict=True)]
    headings = filled(shown)
    rates = {rate.heading: rate.name for rate in columns.rates(merge).values()}
    numbers = {**view.numbers, **rates}
    entries = []
    for row, cells in zip(rows, shown, strict=True):
        entries.append({name: _entry(cells.get(name, ""), row, numbers.get(name, name)) for name in headings})
    return Table(headings, entries)


def _widened(row: Row, narrow: dict[str, str]) -> dict[str, str]:
    """Return the cells that the terminal shows for a row, plus those that it has no room for."""
    cells = {"point": "", "ranks": str(row["n_gpus"])}
    for heading, text in narrow.items():
        cells[heading] = text
        if heading == "speedup":
            cells["efficiency"] = units.percent(row.get("efficiency"))
    if row.get("quality_note"):
        meaningless = ["PSNR", "worst", "SSIM"]
        if is_lossy(row):
            meaningless.append("ref. error")
        if has_lossy_layout(row):
            meaningless.append("error")
        cells |= {heading: f"{cells[heading]}{DAGGER}" for heading in meaningless if cells.get(heading)}
    is_unchecked = row["status"] == Status.OK and row.get("checked") is False
    warnings = ["unchecked" if is_unchecked else "", str(row.get("warnings") or "")]
    return cells | {"warnings": "; ".join(filter(None, warnings))}


def _entry(text: str, row: Row, column: str) -> Entry:
    value = number(row, column)
    if math.isnan(value) or not text or isinstance(row[column], bool):
        return Entry(text)
    return Entry(text, value)


def shown(cell: Any) -> str:
    """Format a cell of a table that a workload recorded."""
    if pd.isna(cell):
        return ""
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)


def markdown(table: Table) -> str:
    lines = [
        [escape(heading) for heading in table.headings],
        ["--:" if table.numeric(heading) else "---" for heading in table.headings],
    ]
    for row in table.rows:
        lines.append([escape(entry.text) for entry in row.values()])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    """Escape text so that Markdown shows it literally. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
