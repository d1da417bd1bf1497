"""The table of all points, for the page and as Markdown."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from results import units
from results.columns import Row
from results.display import columns
from results.display.views import view_of
from results.ranking.ranker import is_lossy
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import RANDOM_WEIGHTS, has_lossy_layout, number

DAGGER = "†"


@dataclass(frozen=True)
class Entry:
    text: str
    order: float | None = None  # what it sorts by, if not by its text


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[dict[str, Entry]]

    @property
    def footnote(self) -> str:
        marked = any(entry.text.endswith(DAGGER) for row in self.rows for entry in row.values())
        return f"{DAGGER} {RANDOM_WEIGHTS}" if marked else ""

    def numeric(self, heading: str) -> bool:
        return heading in self._numeric

    @cached_property
    def _numeric(self) -> set[str]:
        return {heading for row in self.rows for heading, entry in row.items() if entry.order is not None}


def points_table(merge: Merge, most: int | None = None) -> Table:
    rows, view = [merge.rows[point] for point in merge.points][:most], view_of(merge)
    shown = [_widened(row, cells) for row, cells in zip(rows, view.table(merge)[:most], strict=True)]
    headings = columns.filled(shown)
    numbers = {**view.numbers, **{one.heading: one.name for one in columns.rates(merge).values()}}
    return Table(
        headings,
        [
            {name: _entry(cells.get(name, ""), row, numbers.get(name, name)) for name in headings}
            for row, cells in zip(rows, shown, strict=True)
        ],
    )


def _widened(row: Row, narrow: dict[str, str]) -> dict[str, str]:
    """The terminal's cells, and those that it has no room for."""
    cells = {"point": "", "ranks": str(row["n_gpus"])}
    for heading, text in narrow.items():
        cells[heading] = text
        if heading == "speedup":
            cells["efficiency"] = units.percent(row.get("efficiency"))
    if row.get("quality_note"):
        doubtful = [
            "PSNR",
            "worst",
            "SSIM",
            *["ref. error"] * is_lossy(row),
            *["error"] * (has_lossy_layout(row)),
        ]
        cells |= {heading: f"{cells[heading]}{DAGGER}" for heading in doubtful if cells.get(heading)}
    notes = {
        "unchecked": row["status"] == Status.OK and row.get("checked") is False,
        "noisy": row.get("noisy") and not row.get("shared"),
        f"rank {row.get('straggler_rank')} straggles": row.get("straggler_rank") is not None,
    }
    return cells | {"notes": ", ".join(note for note, holds in notes.items() if holds)}


def _entry(text: str, row: Row, column: str) -> Entry:
    value = number(row, column)
    return Entry(text, None if math.isnan(value) or not text or isinstance(row[column], bool) else value)


def shown(cell: Any) -> str:
    """A cell of a workload's own table."""
    if pd.isna(cell):
        return ""
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)


def markdown(table: Table) -> str:
    lines = [
        [escape(heading) for heading in table.headings],
        ["--:" if table.numeric(heading) else "---" for heading in table.headings],
        *([escape(entry.text) for entry in row.values()] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    """Text that Markdown leaves as it is. An underscore within a word means nothing to it."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
