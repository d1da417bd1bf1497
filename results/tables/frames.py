"""Rows as typed DataFrames."""

import csv
from enum import StrEnum
from pathlib import Path
from typing import Any

import pandas as pd

from results.columns import COLUMNS, DTYPES, Row
from results.store.files import atomically
from results.store.records import Cell

_BY_KINDS = {frozenset({kind}): dtype for kind, dtype in DTYPES.items()} | {
    frozenset({int, float}): "float64"
}


def frame(rows: list[Row], leading: list[str]) -> pd.DataFrame:
    names = dict.fromkeys([*leading, *(name for row in rows for name in row)])
    return pd.DataFrame({name: _column(name, [row.get(name) for row in rows]) for name in names})


def joined(table: pd.DataFrame, rows: list[Row], index: list[int]) -> pd.DataFrame:
    """The table with more columns, in which its row `n` has `rows[index[n]]`. Its own columns prevail."""
    more = frame(rows, [])
    more = more.drop(columns=table.columns.intersection(more.columns))
    return pd.concat([table, more.take(index).reset_index(drop=True)], axis=1) if more.size else table


def _column(name: str, cells: list[Cell]) -> pd.Series:
    """A typed column. Whole numbers and booleans stay so beside empty cells."""
    if any(issubclass(kind, StrEnum) for kind in set(map(type, cells))):
        cells = [str(cell) if isinstance(cell, StrEnum) else cell for cell in cells]
    kinds, declared = frozenset(map(type, cells)) - {type(None)}, COLUMNS.get(name)
    dtype: Any = _BY_KINDS.get(kinds, object)
    if declared and not (declared.open and kinds):  # a workload may put anything into an open one
        dtype = declared.dtype
    try:
        return pd.Series(cells, dtype=dtype)
    except (OverflowError, TypeError, ValueError):  # such as a whole number of more than 63 bits
        return pd.Series(cells, dtype=object)


# A cell that starts with one of these is read as a formula. The quote is here to keep the escape reversible.
_RISKY_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def _as_text(cell: object) -> object:
    # Some spreadsheets trim leading spaces first.
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_RISKY_STARTS) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Through `csv`, as pandas is slow to format the many rows of a large sweep."""
    with (
        atomically(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        # With this terminator, a cell that holds either of its characters is quoted.
        writer = csv.writer(file, lineterminator="\r\n")
        writer.writerow(map(_as_text, table.columns))  # a user's script names its own columns
        writer.writerows(zip(*(_cells(column) for _, column in table.items()), strict=True))


def _cells(column: pd.Series) -> list[object]:
    cells: list[object] = column.to_numpy(object, na_value="").tolist()
    if pd.api.types.is_numeric_dtype(column):
        return cells
    safe = {cell: _as_text(cell) for cell in {cell for cell in cells if isinstance(cell, str)}}
    return [safe[cell] if isinstance(cell, str) else cell for cell in cells]
