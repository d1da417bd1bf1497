"""This module declares and checks the keys of `workload=script`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import field
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar

from parallel.layout import AXES, Axis
from parallel.rules import Limits
from results.keys import flatten
from results.store.traits import Key, Kind, Match, Objective
from results.units import counted
from workloads import placeholders
from workloads.config import INCIDENTAL, NULL, LauncherSpec, PointConfig
from workloads.script import launchers
from workloads.script.columns import WALL, is_taken, unit_named, unit_of_column
from workloads.spec import (
    BadInput,
    Config,
    Program,
    Task,
    WorkloadSpec,
    fill,
    require_at_least,
    require_one_of,
)

PATH_BEFORE_SETUP = "SHARDSWEEP_PATH_BEFORE_SETUP"  # a Slurm job exports it, before `launcher.setup` runs

_READING = Key(Kind.TIMING, Match.NEVER, affects_forecast=False)  # it changes nothing that runs

# Whatever is typed here keeps its spelling. An interpolation may give any plain value.
Arguments = list[str | int | None]


class Reduce(StrEnum):
    """Which of the values that a run reports for a column is kept."""

    LAST = "last"
    MEDIAN = "median"


class ScriptSpec(WorkloadSpec):
    name: str = "script"
    target: str = "workloads.script.workload.Script"
    path: Annotated[str, INCIDENTAL] = NULL
    """The script to run as `python -u PATH`. Give exactly one of `path`, `module` and `command`."""
    module: str = NULL
    """The module to run as `python -u -m MODULE`, in place of `path`."""
    command: Arguments = field(default_factory=list)
    """Any program, as a list such as `[bash,run.sh]`, in place of `path`."""
    per_rank: bool = True
    """Whether to start the program on each rank. With `false`, it starts once on each node."""
    args: Arguments = field(default_factory=list)
    """The list of the program's arguments. No shell interprets them."""
    axis_args: dict[str, Arguments] = field(default_factory=lambda: {axis: [] for axis in AXES})
    """Arguments that follow `args` if an axis is in use, such as `{cfg: [--use_cfg_parallel]}`."""
    implied_axes: Annotated[list[str] | None, _READING] = None
    """The axes that the program works out from `WORLD_SIZE`. With null, shardsweep assumes them."""
    # The next three are mappings. With an empty default, Hydra would refuse `workload.patterns={...}`.
    vars: Any = None
    """Variables to sweep and to use in the arguments, as in `+workload.vars.size=512,1024`."""
    patterns: Any = None
    """For each column, a regular expression with at most one group, to find in the program's output."""
    units: Any = None
    """For each column, the unit of numbers that the program reports without one."""
    metrics: Annotated[str | None, INCIDENTAL] = None
    """A JSON or JSON Lines file of figures that the program writes, relative to `directory`."""
    reduce: Annotated[str, tuple(Reduce)] = Reduce.LAST.value
    """Whether to keep the last or the median of the values that one run reports for a column."""
    skip_steps: int = 1
    """How many of the first values the median leaves out. A value that appears only once is kept."""
    objective: Annotated[str | None, _READING] = None
    """The column that ranks the rows, as in `tokens_per_s:max` or `loss:min`. Null ranks by latency."""
    tolerance: Annotated[float | None, _READING] = None
    """The relative error allowed to the program's saved output. Null goes by each tensor's dtype."""
    directory: Annotated[str, INCIDENTAL] = "."
    """The program's working directory."""
    background_timeout: Annotated[float, _READING] = 30
    """How many seconds to wait for processes that the program leaves running."""

    DEFAULTS: ClassVar[Config] = {"dtype": "float32", "warmup_runs": 0, "repeats": 1, "compile": False}
    UNUSED = ("compile", "cuda_graph", "dtype", "seed", "workload.vars")
    KEYS_NAME_LAYOUT: ClassVar[bool] = True
    KEYS_NAMING_POINT = ("env", *(f"workload.{key}" for key in ("args", "command", "metrics", "vars")))
    STARTS_PROGRAM = True

    def ranked_by(self) -> Objective | None:
        """Return the parsed `objective`, or None if rows are ranked by latency as usual."""
        if self.objective in (None, "latency_s:min"):
            return None
        column, _, direction = str(self.objective).rpartition(":")
        if not column or direction not in ("max", "min"):
            raise BadInput(f"workload.objective={self.objective} must be COLUMN:max or COLUMN:min")
        return Objective(column, maximise=direction == "max")

    def unit_of(self, column: str) -> str | None:
        """Return the unit that `workload.units` gives to a column's bare numbers."""
        return flatten(self.units or {}).get(column)

    @classmethod
    def check_together(cls, configs: "Sequence[PointConfig[ScriptSpec]]") -> None:
        """Refuse one metrics file for points that may run at once, which would read each other's figures."""
        files: set[Path] = set()
        for config in configs:
            path = config.workload.metrics
            if path and placeholders.PREFIX not in path:
                file = Path(config.workload.directory, path)
                if file in files:
                    _require_one_at_a_time(path, config.launcher)
                files.add(file)

    @classmethod
    def describe(cls, config: "PointConfig[ScriptSpec]") -> Task:
        workload = config.workload
        _settle_program(workload)
        for key in ("vars", "patterns"):
            fill(workload, **{key: {}})
            if not isinstance(workload[key], dict):
                raise BadInput(f"workload.{key} must be a mapping; add to it with +workload.{key}.NAME=VALUE")

        # `axis_args` is merged into `args`, so that points with the same command line compare equal.
        workload.args = [*_arguments("workload.args", workload.args)]
        for axis, args in workload.axis_args.items():
            require_one_of("a key of workload.axis_args", axis, AXES)
            more = _arguments(f"workload.axis_args.{axis}", args)
            workload.args += more if config.parallel[axis] > 1 else []
        with_args = tuple(Axis(axis) for axis, args in workload.axis_args.items() if args)
        workload.axis_args = {}
        for axis in workload.implied_axes or ():
            require_one_of("workload.implied_axes", axis, AXES)
        implied = None if workload.implied_axes is None else tuple(map(Axis, workload.implied_axes))

        _check_launcher(workload, config.n_gpus)
        _check_figures(workload)
        _check_units(workload)
        fill(config, **cls.DEFAULTS)
        config.model = NULL
        config.profile = False  # the profiler cannot see into another process
        # The script checks its limits itself. Its steps are unknown, so a lossy layout never counts as exact.
        return Task(
            Limits(axes=AXES, unsupported_pairs=frozenset()),
            steps=sys.maxsize,
            objective=workload.ranked_by(),
            program=Program(with_args, implied),
        )


def _settle_program(workload: ScriptSpec) -> None:
    """Check what is to be started, and make its paths absolute."""
    given = [f"workload.{key}" for key in ("path", "module", "command") if workload.get(key)]
    if not given:
        raise BadInput(
            "workload=script needs workload.path, the file that you would give to torchrun, "
            "or workload.module, or workload.command"
        )
    if len(given) > 1:
        raise BadInput(f"{' and '.join(given)} each name a program; keep one")
    if workload.module and not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*(?<!\.py)", workload.module):
        raise BadInput(
            f"workload.module={workload.module} must be a name as for python -m, such as app.train"
        )
    if workload.path and workload.path.endswith((".sh", ".bash")):
        raise BadInput(f"workload.path is run by Python; use workload.command=[bash,{workload.path}]")
    workload.command = [*_arguments("workload.command", workload.command)]
    for key, exists, kind in (("path", Path.is_file, "file"), ("directory", Path.is_dir, "folder")):
        if workload.get(key) is not None:
            path = Path(workload[key]).expanduser().absolute()
            if not exists(path):
                raise BadInput(f"workload.{key}={workload[key]} is not a {kind}")
            workload[key] = str(path)


def _check_launcher(workload: ScriptSpec, n_gpus: int) -> None:
    """Refuse a command that would start another number of ranks than the row has."""
    words = [*map(str, workload.command or [workload.module or workload.path])]
    if words[-2:-1] in (["-c"], ["-lc"]):  # a line for a shell
        words = words[-1].split()
    if not launchers.in_command(words):
        return
    launcher = launchers.in_command([*words, *map(str, workload.args)])
    assert launcher
    if workload.per_rank:
        raise BadInput(
            f"{launcher.name} starts ranks itself, but would be started on every rank; "
            "add workload.per_rank=false, or give its script as workload.path"
        )
    if launcher.ranks and n_gpus % launcher.ranks:
        raise BadInput(
            f"{launcher.name} {launcher.option}={launcher.ranks} would start {launcher.ranks} ranks in a row "
            f"or baseline of {counted(n_gpus, 'rank')}; write ${{n_gpus}} for the number, "
            "or with torchrun leave the option out"
        )


def _check_units(workload: ScriptSpec) -> None:
    if not isinstance(workload.units, dict | None):
        raise BadInput("workload.units must be a mapping; add to it with +workload.units.COLUMN=UNIT")
    for column, name in flatten(workload.units or {}).items():
        if column not in workload.patterns and not workload.metrics:
            raise BadInput(f"workload.units.{column} names no column of workload.patterns")
        stated = unit_of_column(column)
        if not unit_named(str(name), stated and stated.dimension):
            wanted = f"a unit of {stated.dimension}" if stated else "a unit"
            raise BadInput(
                f"workload.units.{column}={name} is not {wanted} that can be given; "
                "times are in ns, us, ms, s, min or h, and sizes in B, kB to TB, or KiB to TiB"
            )


def _require_one_at_a_time(path: str, site: LauncherSpec) -> None:
    if site.get("side_by_side"):
        fix = "launcher.side_by_side=false"
    elif "max_jobs" in site and site["max_jobs"] != 1:
        fix = "launcher.max_jobs=1"
    else:
        return
    raise BadInput(
        f"workload.metrics={path} is one file for jobs that may run at once; have the program write "
        f"${{point_dir}}/{Path(path).name} and name that, or run one job at a time with {fix}"
    )


def _check_figures(workload: ScriptSpec) -> None:
    for column, pattern in workload.patterns.items():
        _check_pattern(column, pattern)
    numbers = {"skip_steps": workload.skip_steps, "tolerance": workload.tolerance}
    numbers["background_timeout"] = workload.background_timeout
    require_at_least({"workload": numbers}, 0, *(f"workload.{key}" for key in numbers))
    columns = [*workload.patterns, WALL]
    # Only a run shows which columns a metrics file has.
    if (objective := workload.ranked_by()) and objective.column not in columns and not workload.metrics:
        raise BadInput(
            f"workload.objective={workload.objective} names no column; there are: {', '.join(columns)}. "
            "Add it with workload.patterns or workload.metrics"
        )


def _arguments(key: str, values: Any) -> list[str]:
    if not isinstance(values, list):
        raise BadInput(f"{key} must be a list, such as [--steps,20]")
    for value in values:
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise BadInput(f"{key} holds {'null' if value is None else repr(value)}, which is no argument")
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


def _check_pattern(column: str, pattern: Any) -> None:
    key = f"workload.patterns.{column}"
    if not str(column).isidentifier() or is_taken(column):
        raise BadInput(f"{key}: the column's name must be a plain word that the table does not already use")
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
