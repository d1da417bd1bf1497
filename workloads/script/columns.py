"""Keeps the names of a program's columns apart from the table's own."""

from parallel.layout import AXES
from results.store.records import FP8_EMULATED
from results.store.traits import Objective
from workloads.config import PointConfig

LATENCY, PEAK = "latency_s", "peak_memory_bytes"  # the table's own columns that a program may fill
WALL, SOURCE = "wall_s", "latency_source"

_LABELS = ("point", "workload", "model", "parallel", "n_gpus", "degree", *AXES)
# Other workloads fill these, and tables and charts give them a meaning.
_OF_WORKLOADS = ("image", "blocks_run", "comm_share", "profiled_s", "plain_rel_error", FP8_EMULATED)


def is_taken(column: str) -> bool:
    """Whether the table has its own use for a column of this name, so that no pattern may fill it."""
    from results.tables import rows  # it imports NumPy, which the ranks' parent can spare

    declared = (*rows.COLUMNS, *rows.REFERENCE_COLUMNS, *rows.FORECAST_COLUMNS, *Objective.INTERVAL)
    return column in (*_LABELS, *declared, WALL, SOURCE) and column not in (LATENCY, PEAK)


def metric_column(key: str) -> str:
    """Name the column of a metrics file's key. A pattern may fill some of ours on purpose, but not a file."""
    from results.tables import rows

    section, _, rest = key.partition(".")
    is_config_key = key in PointConfig.FIELDS or (rest and section in (*PointConfig.FIELDS, "tags"))
    is_ours = is_taken(key) or key in (*rows.MACHINE_COLUMNS, *_OF_WORKLOADS) or is_config_key
    return f"program_{key}" if is_ours else key
