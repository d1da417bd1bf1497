"""This module builds typed DataFrames from rows, and writes them as CSV files that are safe to open."""

import csv
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from results.columns import COLUMNS, DTYPES, Cell, Row
from results.store.files import atomically

_DTYPE_OF_TYPES = {frozenset({kind}): dtype for kind, dtype in DTYPES.items()}
_DTYPE_OF_TYPES[frozenset({int, float})] = "float64"

# A spreadsheet reads a cell that starts so as a formula. The quote is listed to keep the escape reversible.
_RISKY_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def frame(rows: Sequence[Row], leading: Iterable[str]) -> pd.DataFrame:
    """Return the rows as a DataFrame that starts with the `leading` columns, and has all the others too."""
    names = dict.fromkeys(chain(leading, *rows))
    return pd.DataFrame({name: typed_column(name, [row.get(name) for row in rows]) for name in names})


def typed_column(name: str, cells: list[Cell]) -> pd.Series:
    """Return the cells as a Series, in which integers and booleans keep their type beside empty cells."""
    types = types_of(cells)
    if any(issubclass(kind, StrEnum) for kind in types):
        return typed_column(name, [str(cell) if isinstance(cell, StrEnum) else cell for cell in cells])
    dtype: Any = _DTYPE_OF_TYPES.get(types, object)
    declared = COLUMNS.get(name)
    if declared and not (declared.open and types):  # a workload may put anything into an open column
        dtype = declared.dtype
    try:
        return pd.Series(cells, dtype=dtype)
    except (OverflowError, TypeError, ValueError):  # such as a whole number of more than 63 bits
        return pd.Series(cells, dtype=object)


def types_of(cells: Iterable[Cell]) -> frozenset[type]:
    """Return the types of the cells that are not empty."""
    return frozenset(map(type, cells)) - {type(None)}


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table atomically, so that its text stays text when a spreadsheet opens the file.

    This uses `csv`, because pandas is slow to format the many rows of a large sweep.
    """
    with (
        atomically(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        # With this terminator, a cell that holds either of its characters is quoted.
        writer = csv.writer(file, lineterminator="\r\n")
        writer.writerow(map(_escaped, table.columns))  # a user's program chooses the names of its columns
        writer.writerows(zip(*(_csv_cells(column) for _, column in table.items()), strict=True))


def _csv_cells(column: pd.Series) -> list[object]:
    cells: list[object] = column.astype(object).to_numpy(object, na_value="").tolist()
    if pd.api.types.is_numeric_dtype(column):
        return cells
    texts = {cell for cell in cells if isinstance(cell, str)}
    escaped = {text: _escaped(text) for text in texts}
    return [escaped[cell] if isinstance(cell, str) else cell for cell in cells]


def _escaped(text: str) -> str:
    # Some spreadsheets trim leading spaces first.
    return f"'{text}" if text.lstrip(" ").startswith(_RISKY_STARTS) else text
