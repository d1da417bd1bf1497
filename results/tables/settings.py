"""This module turns the config keys of points into columns, whether or not those keys were swept."""

from collections.abc import Callable, Sequence
from functools import cache

from results.columns import Row
from results.keys import as_cell, flatten
from results.store.records import Cell, Point
from results.store.traits import Key, Kind, declared

_LABELLED = ("workload.name", "model.name", "model")  # the columns `workload` and `model` already say these


def task_cells(points: Sequence[Point]) -> list[Row]:
    """Return for each point the keys that say what it computes, such as the size and the seed."""
    return _cells(points, lambda key: key.kind == Kind.WORK and key.column)


def method_cells(points: Sequence[Point]) -> list[Row]:
    """Return for each point the keys that say how it computes, such as `compile`, but not its layout."""
    cells = _cells(points, lambda key: key.kind in (Kind.METHOD, Kind.LOSSY), skipped=("parallel", "n_gpus"))
    return [row | _layout_options(point) for point, row in zip(points, cells, strict=True)]


def _layout_options(point: Point) -> Row:
    """Return the keys under `parallel` other than the degrees of the axes, which are labels."""
    options = point.config.get("parallel", {})
    return {f"parallel.{name}": value for name, value in options.items() if name not in point.labels}


def _cells(points: Sequence[Point], wanted: Callable[[Key], bool], skipped: Sequence[str] = ()) -> list[Row]:
    """Return for each point the keys whose declarations are `wanted`, but none under a `skipped` key."""
    keys_of = {point.labels.get("workload"): point.traits.keys for point in points}

    @cache
    def is_column(workload: Cell, name: str) -> bool:
        return wanted(declared(keys_of[workload], name)) and name not in _LABELLED

    @cache
    def may_hold_columns(workload: Cell, section: str) -> bool:
        keys = keys_of[workload]
        names = [section, *(name for name in keys if name.startswith(f"{section}."))]
        return section not in skipped and any(wanted(declared(keys, name)) for name in names)

    rows: list[Row] = []
    cells: Row = {}
    previous = None
    for point in points:
        workload = point.labels.get("workload")
        config = {name: value for name, value in point.config.items() if may_hold_columns(workload, name)}
        if config != previous:  # the layouts of a task follow one another, and flattening each would be slow
            flat = flatten(config)
            cells = {name: as_cell(value) for name, value in flat.items() if is_column(workload, name)}
            previous = config
        rows.append(cells)
    return rows


def without_implied(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Return the keys, less the defaults that came with the choice of a config group.

    Under `cache=none,taylor`, for example, `cache.interval` follows from `cache.name`.
    """

    def is_implied(key: str) -> bool:
        choice = f"{key.partition('.')[0]}.name"
        if key == choice or choice not in keys:
            return False
        pairs = {(row.get(choice), row.get(key)) for row in rows}
        return len(pairs) == len({chosen for chosen, _ in pairs})

    return [key for key in keys if not is_implied(key)]
