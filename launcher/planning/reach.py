"""Whether a layout reaches a program that the ranks start. If not, its row would time something else."""

import re
from collections.abc import Iterable

from parallel.layout import AXES, Axis, Layout
from workloads.spec import Program

_PARALLEL_KEY = re.compile(r"\$\{[\s.]*parallel\b[.\[]?(\w*)")


def why_not(layout: Layout, program: Program, interpolations: Iterable[str], preset: str) -> str | None:
    """Name the axes of `layout` that the program is not told of, and how to tell it."""
    named = {key for text in interpolations for key in _PARALLEL_KEY.findall(text)}
    if "" in named:  # the whole section, or a key that is itself worked out
        return None
    told = {axis for axis in AXES if axis in named or (axis == preset and "preset" in named)}
    told.update(program.axes_with_args)
    implied = program.implied_axes
    if implied is None:
        # One that reads only WORLD_SIZE has one layout, by whichever name the user gives it.
        implied = (Axis.DATA,) if told or preset == "all" else AXES
    if not (lost := [axis for axis in layout.degrees if axis not in told and axis not in implied]):
        return None
    return (
        f"nothing tells the program of {' or '.join(lost)}; put ${{parallel.{lost[0]}}} in workload.args, "
        f"set workload.axis_args.{lost[0]}, or, if it follows from WORLD_SIZE, "
        f"workload.implied_axes=[{lost[0]}]"
    )
