"""This module builds the DataFrame of `shardsweep.load`.

A column's dtype follows from its declaration or its values, and never from which cells are empty. So tables
of different sweeps can be concatenated, or written to parquet files that read back as one.
"""

import json
import os
import warnings
from collections.abc import Iterable
from itertools import chain

import pandas as pd

from results.columns import COLUMNS, TAG_PREFIX, Cell, Role, Row, Scope, of_scope
from results.tables.frames import typed_column, types_of
from results.tables.history import Sweep, read_sweeps
from results.tables.rows import stored_cells
from results.tables.summary import is_figure

_LARGEST_EXACT_FLOAT = 2**53


def load_table(paths: Iterable[str | os.PathLike[str]]) -> pd.DataFrame:
    """Return the rows of these folders as one table. Among several, warn of each folder with a problem."""
    paths = list(paths)
    sweeps, problems = read_sweeps(paths)
    if len(paths) > 1:
        for problem in problems:
            warnings.warn(problem, stacklevel=4)  # at the call of `shardsweep.load`

    rows: list[Row] = []
    for sweep in sweeps:
        origin = {"folder": str(sweep.folder.path)}
        rows += [sweep.settings[point] | stored_cells(row) | origin for point, row in sweep.rows.items()]
    roles = _roles(sweeps)
    columns = {}
    for name, role in roles.items():
        cells = [row.get(name) for row in rows]
        if name in COLUMNS or types_of(cells):  # nothing tells the type of an undeclared, empty column
            columns[name] = _stable_column(name, role, cells)

    table = pd.DataFrame(columns)
    for role in Role:
        table.attrs[f"{role}s"] = [name for name in columns if roles[name] == role]
    table.attrs["problems"] = problems
    if len(paths) == 1:
        table.attrs["folder"] = str(sweeps[0].folder.path)
    return table


def _roles(sweeps: list[Sweep]) -> dict[str, Role]:
    """Return the role of every column, in the order of the table."""
    labels: dict[str, Cell] = {}
    in_rows: Row = {}
    keys: Row = {}
    for sweep in sweeps:
        labels |= dict.fromkeys(sweep.labels)
        for point, row in sweep.rows.items():
            in_rows |= row
            keys |= sweep.settings[point]
    scopes = [Scope.LABEL, Scope.ALL, Scope.SOME]
    if any(sweep.forecast for sweep in sweeps):
        scopes.append(Scope.FORECAST)
    declared = [column.name for column in of_scope(*scopes)]

    roles = {}
    for name in chain(["point"], labels, declared, in_rows, keys):
        if name in COLUMNS:
            roles[name] = COLUMNS[name].role
        elif name.startswith(TAG_PREFIX):
            roles[name] = Role.ORIGIN
        elif name in in_rows and name not in labels:
            roles[name] = Role.RESULT
        else:
            roles[name] = Role.SETTING
    return roles


def _stable_column(name: str, role: Role, cells: list[Cell]) -> pd.Series:
    """Return a typed column that is never of dtype `object`, which parquet files cannot hold."""
    declared = COLUMNS.get(name)
    is_measured = declared.dtype == "float64" if declared else role == Role.RESULT
    # A program may print 3 one night, and 2.5 or nan the next.
    if is_measured and types_of(cells) != {float} and all(map(_fits_float, cells)):
        return pd.Series([None if cell is None else float(cell) for cell in cells], dtype="float64")
    column = typed_column(name, cells)
    if column.dtype == object:
        return pd.Series([_as_text(cell) for cell in cells], dtype="string")
    return column


def _fits_float(cell: Cell) -> bool:
    if type(cell) is int:
        return abs(cell) <= _LARGEST_EXACT_FLOAT
    return cell is None or is_figure(cell)


def _as_text(cell: Cell) -> str | None:
    if isinstance(cell, str):
        return cell.encode(errors="replace").decode()  # Arrow refuses a file name that is not UTF-8
    return None if cell is None else json.dumps(cell)
