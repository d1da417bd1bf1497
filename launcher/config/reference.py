"""`+reference.KEY=VALUE`: overrides for each work's reference, and for no other point."""

from collections.abc import Callable, Sequence

from launcher.config.overrides import Grid, parse, parse_axis
from launcher.config.schema import SWEEP_KEYS, LayoutRequest
from workloads.spec import BadInput

PREFIX = "reference."


def take_reference(grids: list[Grid], options: Callable[[str], list[str]]) -> Grid:
    """Remove these overrides from the grids, and return them without their prefix."""
    reference: Grid = {}
    for name in dict.fromkeys(name for grid in grids for name in grid if f"{name}.".startswith(PREFIX)):
        first, *others = (grid.pop(name, None) for grid in grids)
        key, line = name.removeprefix(PREFIX), first and str(first.override.input_line)
        if (
            not (first and line)
            or first.size > 1
            or any(line != (a and a.override.input_line) for a in others)
        ):
            raise BadInput(f"{name} belongs to the whole sweep, and takes one value")
        if key == name or first.override.is_delete():
            raise BadInput(f"{line}: give each of the reference's keys as +reference.KEY=VALUE")
        if key.partition(".")[0] in LayoutRequest.FIELDS:
            raise BadInput(f"{line}: a reference always runs on one rank, so it takes no layout")
        if key in (*SWEEP_KEYS, "workload", "launcher", "experiment"):
            raise BadInput(f"{line}: a reference cannot have its own {key}")
        adds = first.override.is_force_add() or any(_adds(grid, key) for grid in grids)
        reference[key] = parse_axis(f"{'++' * adds}{key}={line.partition('=')[2]}", options)
    return reference


def _adds(grid: Grid, key: str) -> bool:
    return key in grid and str(grid[key].override.input_line).startswith("+")


def replaced(lines: Sequence[str], dropped: Sequence[str], reference: Grid) -> list[str]:
    """A point's overrides with the reference's in their place, and without any of the `dropped` keys."""
    gone = tuple(f"{key}." for key in dropped)
    kept = [
        line
        for line in lines
        if (key := parse(line).key_or_group) not in reference and not f"{key}.".startswith(gone)
    ]
    return [*kept, *(str(axis.override.input_line) for axis in reference.values())]
