"""CSV files in which text stays text when a spreadsheet opens them."""

from pathlib import Path

import pandas as pd

from results.store.folder import atomically

# A cell that starts with one of these is read as a formula. The quote is here to keep the escape reversible.
_RISKY_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def _as_text(cell: object) -> object:
    # Some spreadsheets trim leading spaces first.
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_RISKY_STARTS) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    text = table.select_dtypes(include=["object", "string"]).columns
    safe = table.assign(**{name: table[name].astype(object).map(_as_text) for name in text})
    safe = safe.rename(columns=_as_text)  # a user's script names its own columns
    with atomically(path) as scratch:
        # With this terminator, a cell that holds either of its characters is quoted.
        safe.to_csv(scratch, index=False, encoding="utf-8", errors="replace", lineterminator="\r\n")
