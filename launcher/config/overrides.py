"""Hydra's override grammar: from `degree=1,2,4` to the choices on each axis of a grid."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from results.store.records import one_line
from workloads.spec import BadInput

_HYDRA_KEYS = {
    "hydra/launcher": "use launcher=slurm or launcher=local",
    "hydra.launcher": "use launcher=slurm with launcher.partition=... and the like",
    "hydra.sweep.dir": "use out=DIR",
    "hydra.run.dir": "use out=DIR",
    "hydra.searchpath": "use --config-dir DIR",
    "hydra.job.env_set": "use +env.NAME=VALUE",
}

_ARGUMENT_KEYS = re.compile(r"\+*workload\.(args|axis_args)\b")
# A bare item of a list. What is quoted or interpolated is matched only to be passed over.
_LIST_ITEM = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{.*?\}|(?<=[\[,])\s*([\w.+-]+)\s*(?=[,\]])"""
)


@dataclass(frozen=True)
class Axis:
    """One override, and how many values it takes. They are listed only once the grid is known to be small."""

    override: Override
    size: int

    @property
    def key(self) -> str:
        return self.override.key_or_group

    def choices(self) -> Iterator[str]:
        """One override of one value for each."""
        if not self.override.is_sweep_override():
            return iter([str(self.override.input_line)])
        return (f"{self.override.get_key_element()}={v}" for v in self.override.sweep_string_iterator())


Grid = dict[str, Axis]


def grid_size(grid: Grid) -> int:
    return math.prod(axis.size for axis in grid.values())


def quoting_hint(key: str) -> str:
    return f"to keep text whole, quote it for both the shell and Hydra: \"{key}='a cat, sitting'\""


@cache
def parse(line: str) -> Override:
    key, equals, _ = line.partition("=")
    if not equals and not line.startswith("~"):
        raise BadInput(f"{line!r} is not KEY=VALUE; if it is part of a value, {quoting_hint('KEY')}")
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        if "while evaluating" in str(error):  # a function such as range() was called wrongly
            raise BadInput(f"{line}: {one_line(str(error).splitlines()[0])}") from None
        raise BadInput(
            f"{line} does not fit Hydra's grammar; {quoting_hint(key)}, with \\' for an apostrophe"
        ) from None


def parse_axis(line: str, options: Callable[[str], list[str]]) -> Axis:
    """`options(group)` lists a config group, for `glob`."""
    override = parse(_with_quoted_arguments(line))
    key, value = override.key_or_group, override.value()
    if override.is_hydra_override():
        fix = next((fix for start, fix in _HYDRA_KEYS.items() if key.startswith(start)), "leave it out")
        raise BadInput(f"{key} has no effect, as shardsweep plans and launches the sweep itself; {fix}")
    if key.startswith("env.") and not override.is_delete():  # every variable is new, so `+` is implied
        override = parse("++" + line.lstrip("+"))
    if isinstance(value, Glob) and (names := value.filter(options(key))):
        return parse_axis(f"{override.get_key_element()}={','.join(names)}", options)
    if override.is_interval_sweep():
        raise BadInput(f"{line}: an interval has no end of values; list them, or use range()")

    if isinstance(value, RangeSweep):
        span, step = Decimal(str(value.stop)) - Decimal(str(value.start)), Decimal(str(value.step))
        size = max(math.ceil(span / step), 0) if step and span.is_finite() else 0
    elif isinstance(value, Glob):
        size = 0
    else:
        size = len(list(override.sweep_iterator())) if override.is_sweep_override() else 1
    if not size:
        raise BadInput(f"{line} has no values")
    return Axis(override, size)


def _with_quoted_arguments(line: str) -> str:
    """A script's arguments stay as they were typed, where Hydra would make 1.1 of 1.10."""
    key, equals, value = line.partition("=")
    if not (_ARGUMENT_KEYS.match(key) and value.startswith(("[", "{"))):
        return line
    return key + equals + _LIST_ITEM.sub(lambda m: m[0] if m[1] in (None, "null") else f"'{m[1]}'", value)
