"""Keeps the names of a program's columns apart from the table's own."""

from parallel.layout import AXES
from results.columns import COLUMNS, is_reserved
from results.store.traits import Objective
from workloads.config import PointConfig

LATENCY, PEAK = "latency_s", "peak_memory_bytes"  # the table's own columns that a program may fill
WALL, SOURCE = "wall_s", "latency_source"

_TAKEN = ("degree", *AXES, *Objective.INTERVAL, WALL, SOURCE)
_AS_OURS = (LATENCY, PEAK, "samples_per_s", "tflops")  # under these names, a file's figures mean what ours do


def is_taken(column: str) -> bool:
    """Whether the table has its own use for a column of this name, so that no pattern may fill it."""
    return column in _TAKEN or (is_reserved(column) and column not in _AS_OURS)


def metric_column(key: str) -> str:
    """Name the column of a metrics file's key. A pattern may fill some of ours on purpose, but not a file."""
    section, _, rest = key.partition(".")
    is_config_key = key in PointConfig.FIELDS or (rest and section in (*PointConfig.FIELDS, "tags"))
    is_ours = key in _TAKEN or (key in COLUMNS and key not in _AS_OURS) or is_config_key
    return f"program_{key}" if is_ours else key
