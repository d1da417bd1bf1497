"""How far a point's saved tensors may be from those that they are checked against."""

from collections.abc import Mapping

# docs/results.md says how these two were chosen.
_ROUNDING_MARGIN = 2
_WIDEST = 0.25


def widened(tolerances: Mapping[str, float | None], rounding: Mapping[str, float]) -> dict[str, float | None]:
    """Return the tolerances, each raised to clear the rounding that was measured for its tensor."""
    return {
        name: tolerance and max(tolerance, min(_ROUNDING_MARGIN * rounding.get(name, 0), _WIDEST))
        for name, tolerance in tolerances.items()
    }
