"""Rows as typed DataFrames."""

from enum import StrEnum
from typing import Any

import pandas as pd

from results.columns import COLUMNS, DTYPES, Row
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
