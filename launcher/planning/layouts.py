"""This module works out the layouts that `parallel`, `degree` and `n_gpus` ask for."""

import re
from collections.abc import Sequence

from launcher.config.schema import MAX_RANKS, LayoutRequest
from parallel import rules
from parallel.layout import AXES, OPTIONS, Axis, Layout
from parallel.rules import Limits
from workloads.spec import BadInput, Program

USUAL_PRESET = "ulysses"
_PARALLEL_KEY = re.compile(r"\$\{[\s.]*parallel\b[.\[]?(\w*)")


def default_preset(config: LayoutRequest, program: Program | None, interpolations: Sequence[str]) -> str:
    """Return the axis that `degree` goes to if `parallel` is not chosen.

    A program that is told of no axis can only go by WORLD_SIZE, which usually means data parallelism.
    """
    if program is None or any(config.parallel[axis] for axis in AXES):
        return USUAL_PRESET
    named = _parallel_keys_in(interpolations)
    if program.axes_with_args or named & {*AXES, "preset", ""}:
        return USUAL_PRESET
    return str(program.implied_axes[0] if program.implied_axes else Axis.DATA)


def asked_for(config: LayoutRequest, limits: Limits) -> list[tuple[Layout, str | None]]:
    """Return the layouts that a config names, each with the reason why it cannot run, or None."""
    parallel, degree, n_gpus = config.parallel, config.degree, config.n_gpus
    given = {axis: parallel[axis] for axis in AXES if parallel[axis] is not None}
    layout = rules.with_degrees(Layout(**{option: parallel[option] for option in OPTIONS}), given)
    ranks = max(n_gpus or 1, layout.world_size * (degree or 1))
    if ranks > MAX_RANKS:
        raise BadInput(f"degree, n_gpus and the parallel axes ask for {ranks} ranks; the most is {MAX_RANKS}")
    if parallel.preset == "all":
        return _all(layout, given, n_gpus, degree, limits)

    preset = Axis(parallel.preset)
    if degree and given.get(preset, degree) != degree:
        return [(layout, f"degree={degree} and parallel.{preset}={given[preset]} disagree; give one of them")]
    if degree:
        layout = rules.with_degrees(layout, {preset: degree})
    # What `n_gpus` leaves over goes to the preset's axis, or from a given Ulysses degree to ring.
    spare = None if degree else preset
    if degree and preset == Axis.ULYSSES:
        spare = Axis.RING
    if n_gpus and spare and spare not in given and n_gpus % layout.world_size == 0:
        layout = rules.with_degrees(layout, {spare: n_gpus // layout.world_size})

    if n_gpus and n_gpus != layout.world_size:
        return [(layout, _mismatch(layout, n_gpus, limits))]
    return [(layout, refusal(layout, limits))]


def refusal(layout: Layout, limits: Limits) -> str | None:
    """Return the rule that a layout breaks and the nearest layouts that can run, or None if it can run."""
    rule = rules.why_not(layout, limits)
    return rule and f"{rule}; nearest layouts that can run: {_listed(rules.nearest(layout, limits), layout)}"


def _all(
    layout: Layout, given: dict[Axis, int], n_gpus: int | None, degree: int | None, limits: Limits
) -> list[tuple[Layout, str | None]]:
    """Return every valid layout of the requested size that keeps the `given` degrees."""
    if n_gpus and degree and n_gpus != degree:
        return [
            (layout, f"under parallel=all, degree={degree} and n_gpus={n_gpus} disagree; give one of them")
        ]
    size = n_gpus or degree
    if not size:
        raise BadInput("parallel=all needs the number of ranks: add n_gpus=8, for example")
    valid = rules.valid_layouts(size, limits, layout)
    fitting = [candidate for candidate in valid if _keeps(candidate, given)]
    if fitting:
        return [(candidate, None) for candidate in fitting]
    kept = "".join(f" with {axis}={value}" for axis, value in given.items())
    others = _listed(rules.closest_of_size(layout, size, limits)[:4], layout)
    return [(layout, f"no layout of {size} ranks{kept} can run this task; layouts that fit {size}: {others}")]


def _keeps(layout: Layout, degrees: dict[Axis, int]) -> bool:
    return all(getattr(layout, axis) == degree for axis, degree in degrees.items())


def _mismatch(layout: Layout, n_gpus: int, limits: Limits) -> str:
    """Return the message for a layout whose degrees do not multiply to `n_gpus`."""
    degrees = layout.degrees
    product = " × ".join(map(str, degrees.values())) + " = " if len(degrees) > 1 else ""
    fitting = _listed(rules.closest_of_size(layout, n_gpus, limits)[:4], layout)
    return (
        f"{' × '.join(degrees) or 'the layout'} is {product}{layout.world_size} ranks, but n_gpus={n_gpus}; "
        f"layouts that fit {n_gpus}: {fitting}"
    )


def _listed(layouts: list[Layout], asked: Layout) -> str:
    def name(layout: Layout) -> str:
        keys = {str(axis): degree for axis, degree in layout.degrees.items()}
        if asked.num_patches and layout.num_patches and layout.num_patches != asked.num_patches:
            keys["num_patches"] = layout.num_patches
        return " ".join(f"{key}={n}" for key, n in keys.items()) or "one rank"

    return ", ".join(map(name, layouts)) or "none"


def why_not_for_program(
    layout: Layout, program: Program, interpolations: Sequence[str], preset: str
) -> str | None:
    """Return why a program cannot run this layout, if nothing tells it of one of the layout's axes.

    The program would then run another layout, and the row would be timed under the wrong name.
    """
    named = _parallel_keys_in(interpolations)
    if "" in named:
        return None
    told = {axis for axis in AXES if axis in named or (axis == preset and "preset" in named)}
    told.update(program.axes_with_args)
    implied = program.implied_axes
    if implied is None:
        # A program that reads only WORLD_SIZE has one layout, under whichever name the user gives it.
        implied = (Axis.DATA,) if told or preset == "all" else AXES
    lost = [axis for axis in layout.degrees if axis not in told and axis not in implied]
    if not lost:
        return None
    return (
        f"nothing tells the program of {' or '.join(lost)}; put ${{parallel.{lost[0]}}} in workload.args, "
        f"set workload.axis_args.{lost[0]}, or, if it follows from WORLD_SIZE, "
        f"workload.implied_axes=[{lost[0]}]"
    )


def _parallel_keys_in(interpolations: Sequence[str]) -> set[str]:
    """Return the keys of `parallel` that are interpolated. "" is the whole section, or a computed key."""
    return set(_PARALLEL_KEY.findall(" ".join(interpolations)))
