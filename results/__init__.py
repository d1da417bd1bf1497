"""This package stores a sweep's records, merges them into tables, and ranks and shows the rows.

It imports no torch.
"""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def load(*folders: str | PathLike[str]) -> "pd.DataFrame":
    """Return the rows of one or more sweep folders as one typed table."""
    # Ranks import this package to write their records, and must not wait for pandas.
    from results.tables.loading import load_table

    return load_table(folders)
