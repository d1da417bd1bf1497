"""The columns that say what each row computed, whether or not those keys were swept."""

from collections.abc import Sequence
from functools import cache

from results.columns import Row
from results.keys import as_cell, flatten
from results.store.records import Cell, Point
from results.store.traits import Kind, Traits, declared

_LABELLED = ("workload.name", "model.name", "model")  # the columns `workload` and `model` say these


def task_cells(points: Sequence[Point]) -> tuple[list[Row], list[int]]:
    """Each distinct set of cells once, and for each point the index of its own."""
    traits = {point.labels.get("workload"): point.traits for point in points}

    @cache
    def is_column(workload: Cell, name: str) -> bool:
        key = declared(traits[workload].keys, name)
        return key.kind == Kind.WORK and key.column and name not in _LABELLED

    others = {workload: _without_work(one) for workload, one in traits.items()}
    rows: list[Row] = []
    index, last = [], None
    for point in points:
        workload = point.labels.get("workload")
        work = {name: value for name, value in point.config.items() if name not in others[workload]}
        if work != last:  # the layouts of a work follow one another, and flattening each would take long
            rows.append({name: as_cell(v) for name, v in flatten(work).items() if is_column(workload, name)})
            last = work
        index.append(len(rows) - 1)
    return rows, index


def _without_work(traits: Traits) -> set[str]:
    """The top-level keys that have no key of the work under them."""
    work = {name.partition(".")[0] for name, key in traits.keys.items() if key.kind == Kind.WORK}
    return traits.keys.keys() - work
