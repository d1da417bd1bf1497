"""The sweep folder: its format, the merge into tables, and what is read off them. Imports no torch."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def load(folder: str | PathLike[str]) -> "pd.DataFrame":
    """The table of `results.csv`, typed, and merged afresh from the folder's records."""
    # Ranks import this package to write their records, and have no use for pandas.
    from results.store.folder import SweepFolder
    from results.tables.merge import Merge

    merge = Merge(SweepFolder(folder))
    table = merge.results()
    table.attrs["folder"] = str(merge.folder.path)
    return table
