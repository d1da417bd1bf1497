"""The script workload's keys."""

import re
import sys
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from parallel.layout import AXES
from parallel.rules import Limits
from workloads.config import INCIDENTAL, NULL, PointConfig
from workloads.spec import BadInput, Config, Work, WorkloadSpec, fill, require_one_of

# A pattern may fill these of the table's own columns, and no other.
MEASURES = ("latency_s", "peak_memory_bytes")
_TAKEN = ("point", "workload", "model", "parallel", "n_gpus", *AXES, "latency_source", "wall_s")

# Whatever is typed here keeps its spelling. An interpolation may give any plain value.
Arguments = list[str | int | None]


class ScriptSpec(WorkloadSpec):
    name: str = "script"
    target: str = "workloads.script.workload.Script"
    path: Annotated[str, INCIDENTAL] = NULL
    args: Arguments = field(default_factory=list)
    # More arguments, for each axis that is in use.
    axis_args: dict[str, Arguments] = field(default_factory=lambda: {axis: [] for axis in AXES})
    # Mappings. An empty one would refuse `workload.patterns={...}`, whose keys are all new to Hydra.
    vars: Any = None  # values of the user's own, to sweep and to name in `args`
    patterns: Any = None  # by column
    directory: Annotated[str, INCIDENTAL] = "."  # the script's working directory

    DEFAULTS: ClassVar[Config] = {"dtype": "float32", "warmup_runs": 0, "repeats": 1, "compile": False}
    UNUSED = ("compile", "cuda_graph", "dtype", "seed", "workload.vars")
    KEYS_NAME_LAYOUT: ClassVar[bool] = True

    @classmethod
    def describe(cls, config: "PointConfig[ScriptSpec]") -> Work:
        workload = config.workload
        if not workload.path:
            raise BadInput("workload=script needs workload.path, the file that you would give to torchrun")
        for key, exists, kind in (("path", Path.is_file, "file"), ("directory", Path.is_dir, "folder")):
            if not exists(path := Path(workload[key]).expanduser().absolute()):
                raise BadInput(f"workload.{key}={workload[key]} is not a {kind}")
            workload[key] = str(path)

        for key in ("vars", "patterns"):
            fill(workload, **{key: {}})
            if not isinstance(workload[key], dict):
                raise BadInput(f"workload.{key} must be a mapping; add to it with +workload.{key}.NAME=VALUE")

        # Folded in, so that points with one command line are one point.
        workload.args = [*_arguments("workload.args", workload.args)]
        for axis, args in workload.axis_args.items():
            require_one_of("a key of workload.axis_args", axis, AXES)
            more = _arguments(f"workload.axis_args.{axis}", args)
            workload.args += more if config.parallel[axis] > 1 else []
        workload.axis_args = {}

        for column, pattern in workload.patterns.items():
            _check_pattern(column, pattern)
        fill(config, **cls.DEFAULTS)
        config.model, config.profile = NULL, False  # the profiler cannot see into another process
        # The script knows its own limits. Its steps are unknown, so a stale layout is never exact.
        return Work(Limits(axes=AXES, unsupported_pairs=frozenset()), steps=sys.maxsize)


def _arguments(key: str, values: Any) -> list[str]:
    if not isinstance(values, list):
        raise BadInput(f"{key} must be a list, such as [--steps,20]")
    for value in values:
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise BadInput(f"{key} holds {'null' if value is None else repr(value)}, which is no argument")
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


def _check_pattern(column: str, pattern: Any) -> None:
    from results.tables.rows import (
        COLUMNS,  # it imports NumPy, which the process that starts the ranks can spare
    )

    key = f"workload.patterns.{column}"
    if not str(column).isidentifier() or (column in (*_TAKEN, *COLUMNS) and column not in MEASURES):
        raise BadInput(f"{key}: name the column with a plain word that the table does not already use")
    if not isinstance(pattern, str):
        raise BadInput(f"{key}={pattern} must be a regular expression, in quotes")
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise BadInput(f"{key} is not a regular expression: {error}") from None
    if groups > 1:
        raise BadInput(
            f"{key} has {groups} groups; keep the one around the value, and write (?:…) for the rest"
        )
