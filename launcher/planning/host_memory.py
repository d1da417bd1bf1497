"""This module adds up the host memory that a point needs on a node."""

from collections.abc import Sequence

from results import units
from results.store.records import Point
from workloads.registry import config_of, spec_of


def of_node(point: Point, ranks: int) -> int:
    """Estimate the bytes that a node with so many of the point's ranks needs, or return 0 if unknown."""
    return ranks * (spec_of(point.config).host_memory(config_of(point)) or 0) + _offloaded(point)


def notes(points: Sequence[Point]) -> list[str]:
    """Return a note on the most host memory that `offload` takes, if any point is known to take some."""
    largest = max(points, key=_offloaded, default=None)
    if largest is None or not _offloaded(largest):
        return []
    return [
        f"offload keeps about {units.size(_offloaded(largest))} of weights in host memory for {largest.id}, "
        f"which a node's ranks share. With one rank, the node needs about {units.size(of_node(largest, 1))}"
    ]


def _offloaded(point: Point) -> int:
    if not point.config.get("offload"):
        return 0
    return spec_of(point.config).offloaded_bytes(config_of(point)) or 0
