"""Sweep multi-GPU layouts from Python. docs/python.md has examples.

table = shardsweep.sweep("parallel=ulysses", "degree=1,2", out="sweeps/a")
table = shardsweep.load("sweeps/a")
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher import __version__
from results.errors import ShardsweepError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ShardsweepError", "__version__", "load", "sweep"]

_Path = str | os.PathLike[str]


def sweep(
    *overrides: str, out: _Path | None = None, config_dir: _Path | Sequence[_Path] = (), verbose: bool = False
) -> "pd.DataFrame":
    """Run `shardsweep -m OVERRIDES...` and return its table, with the folder's path in `attrs["folder"]`.

    Raises `ShardsweepError` for bad input. A point that goes wrong is a row, not an error. With `verbose`,
    what the command would print goes to `sys.stdout`.
    """
    from launcher.child import run_sweep

    directories = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir
    folder = None if out is None else os.fspath(out)
    return load(run_sweep(overrides, folder, [os.fspath(one) for one in directories], verbose))


def load(folder: _Path) -> "pd.DataFrame":
    """The table of a sweep folder, finished or not. Raises `ShardsweepError` if it is not one."""
    import results

    return results.load(folder)
