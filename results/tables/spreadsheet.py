"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
from pathlib import Path

import pandas as pd

from results.store.folder import atomically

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
