"""Rows as typed DataFrames."""

from enum import StrEnum
from typing import Any

import pandas as pd

from results.store.records import Cell
from results.tables.rows import COLUMNS, FORECAST_COLUMNS, Row


def frame(rows: list[Row], leading: list[str]) -> pd.DataFrame:
    names = dict.fromkeys([*leading, *(name for row in rows for name in row)])
    dtypes = COLUMNS | FORECAST_COLUMNS
    return pd.DataFrame({name: _column([row.get(name) for row in rows], dtypes.get(name)) for name in names})


def _column(cells: list[Cell], dtype: Any) -> pd.Series:
    """A typed column. Whole numbers and booleans stay so beside empty cells."""
    cells = [str(cell) if isinstance(cell, StrEnum) else cell for cell in cells]
    if dtype is None:
        kinds = frozenset(type(cell) for cell in cells if cell is not None)
        nullable = {frozenset({bool}): "boolean", frozenset({int}): "Int64", frozenset({str}): "string"}
        dtype = nullable.get(kinds, "float64" if kinds and kinds <= {int, float} else object)
    return pd.Series(cells, dtype=dtype)
