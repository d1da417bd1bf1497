"""From `parallel`, `degree` and `n_gpus` to layouts."""

import re
from collections.abc import Iterable

from launcher.config.schema import MAX_RANKS, LayoutRequest
from parallel import rules
from parallel.layout import AXES, OPTIONS, Axis, Layout
from parallel.rules import Limits
from workloads.spec import BadInput, Program

_PARALLEL_KEY = re.compile(r"\$\{[\s.]*parallel\b[.\[]?(\w*)")


def asked_for(config: LayoutRequest, limits: Limits) -> list[tuple[Layout, str | None]]:
    """The layouts that a config names, each with the reason why it cannot run, if there is one."""
    parallel, degree, n_gpus = config.parallel, config.degree, config.n_gpus
    given = {axis: parallel[axis] for axis in AXES if parallel[axis] is not None}
    layout = rules.with_degrees(Layout(**{option: parallel[option] for option in OPTIONS}), given)
    if (ranks := max(n_gpus or 1, layout.world_size * (degree or 1))) > MAX_RANKS:
        raise BadInput(f"degree, n_gpus and the parallel axes ask for {ranks} ranks; the most is {MAX_RANKS}")
    if parallel.preset == "all":
        return _all(layout, given, n_gpus, degree, limits)

    preset = Axis(parallel.preset)
    if degree and given.get(preset, degree) != degree:
        return [(layout, f"degree={degree} and parallel.{preset}={given[preset]} disagree; give one of them")]
    if degree:
        layout = rules.with_degrees(layout, {preset: degree})
    # What `n_gpus` leaves over goes to the preset's axis, or from a given Ulysses degree to ring.
    spare = preset if not degree else Axis.RING if preset == Axis.ULYSSES else None
    if n_gpus and spare and spare not in given and n_gpus % layout.world_size == 0:
        layout = rules.with_degrees(layout, {spare: n_gpus // layout.world_size})

    if n_gpus and n_gpus != layout.world_size:
        return [(layout, _mismatch(layout, n_gpus, limits))]
    return [(layout, refusal(layout, limits))]


def refusal(layout: Layout, limits: Limits) -> str | None:
    rule = rules.why_not(layout, limits)
    return rule and f"{rule}; nearest layouts that can run: {_listed(rules.nearest(layout, limits), layout)}"


def _all(
    layout: Layout, given: dict[Axis, int], n_gpus: int | None, degree: int | None, limits: Limits
) -> list[tuple[Layout, str | None]]:
    if n_gpus and degree and n_gpus != degree:
        return [
            (layout, f"under parallel=all, degree={degree} and n_gpus={n_gpus} disagree; give one of them")
        ]
    if not (size := n_gpus or degree):
        raise BadInput("parallel=all needs the number of ranks: add n_gpus=8, say")
    valid = rules.valid_layouts(size, limits, layout)
    fitting = [one for one in valid if all(getattr(one, axis) == value for axis, value in given.items())]
    if fitting:
        return [(one, None) for one in fitting]
    kept = "".join(f" with {axis}={value}" for axis, value in given.items())
    others = _listed(rules.closest_of_size(layout, size, limits)[:4], layout)
    return [(layout, f"no layout of {size} ranks{kept} can run this work; layouts that fit {size}: {others}")]


def _mismatch(layout: Layout, n_gpus: int, limits: Limits) -> str:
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
    layout: Layout, program: Program, interpolations: Iterable[str], preset: str
) -> str | None:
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
