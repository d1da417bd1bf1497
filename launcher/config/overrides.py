"""Hydra's override grammar: from `degree=1,2,4` to the choices on each axis of a grid."""

import math
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from launcher.config import hydra_internals, spelling
from results.store.records import one_line
from results.store.secrets import is_secret
from workloads.spec import BadInput

_PARSER = OverridesParser.create()
_HYDRA_KEYS = {
    "hydra/launcher": "use launcher=slurm or launcher=local",
    "hydra.launcher": "use launcher=slurm with launcher.partition=... and the like",
    "hydra.sweep.dir": "use out=DIR",
    "hydra.run.dir": "use out=DIR",
    "hydra.searchpath": "use --config-dir DIR",
    "hydra.job.env_set": "use +env.NAME=VALUE",
    "hydra.job.env_copy": "leave it out: the ranks inherit the environment",
    "hydra.sweeper.params": "use -m KEY=A,B, or put it in a site file",
    "hydra.mode": "use -m",
}

# A bare item of a list. What is quoted or interpolated is matched only to be passed over.
_LIST_ITEM = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{.*?\}|(?<=[\[,])((?:\$\{[^{}]*\}|[^][,'"{}\\])+)(?=[,\]])"""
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
        return (f"{self.override.get_key_element()}={v}" for v in self._as_typed.sweep_string_iterator())

    def first(self) -> str:
        """An override of one of its values. Unlike `choices`, it lists no range in order to shuffle it."""
        if isinstance(values := self.override.value(), RangeSweep):
            return f"{self.override.get_key_element()}={values.start}"
        return next(self.choices())

    @cached_property
    def _as_typed(self) -> Override:
        return hydra_internals.respelt(self.override, lambda text, value: text)


Grid = dict[str, Axis]


def grid_size(grid: Grid) -> int:
    return math.prod(axis.size for axis in grid.values())


def quoting_hint(key: str, text: str = "a cat, sitting") -> str:
    if is_secret(key):  # once quoted, its value could no longer be found and hidden
        return f"to keep a secret whole, export it and write '{key}=${{oc.env:{key.rpartition('.')[2]}}}'"
    word = f"{key}={QuotedString(text, Quote.single).with_quotes()}"
    for_shell = shlex.quote(word) if re.search(r'["$`!]|\\\\', word) else f'"{word}"'
    return f"to keep text whole, quote it for both the shell and Hydra: {for_shell}"


def hydra_refusal(key: str) -> str:
    fix = next((fix for start, fix in _HYDRA_KEYS.items() if key.startswith(start)), "leave it out")
    return f"{key} has no effect, as shardsweep plans and launches the sweep itself; {fix}"


@cache
def parse(line: str) -> Override:
    key, equals, value = line.partition("=")
    if not equals and not line.startswith("~"):
        raise BadInput(f"{line!r} is not KEY=VALUE; if it is part of a value, {quoting_hint('KEY')}")
    try:
        return _PARSER.parse_overrides([line])[0]
    except RecursionError:
        raise BadInput(f"the value of {key} is nested too deeply") from None
    except HydraException as error:
        if "while evaluating" in str(error):  # a function such as range() was called wrongly
            raise BadInput(f"{line}: {one_line(str(error).splitlines()[0])}") from None
    if not re.fullmatch(r"[~+]*[\w./@$-]+", key, re.ASCII):
        raise BadInput(f"{key!r} is not a key: write KEY=VALUE, with no space before the =")
    if not value.startswith(("[", "{")):
        culprit = f"the value of {key}" if is_secret(key) else line
        raise BadInput(f"{culprit} does not fit Hydra's grammar; {quoting_hint(key, value)}")
    # Hydra's grammar has no bare `=` or `(`, which a program's arguments often hold.
    if (quoted := _LIST_ITEM.sub(_quote_item, value)) != value:
        return parse(f"{key}={quoted}")
    raise BadInput(
        f"{line} does not fit Hydra's grammar; in a list, quote each item: \"{key}=['--name','Ada\\'s']\"; "
        f"or, {quoting_hint(key, value)}"
    )


def _quote_item(found: re.Match[str]) -> str:
    item = (found[1] or "").strip()
    return found[0] if re.fullmatch(r"[\w.+-]*", item, re.ASCII) else f"'{item}'"


@cache
def parse_spelt(line: str) -> Override:
    """As `parse`, with the marks of `spelling` in its value."""
    override = parse(line)
    value = override.value()
    plain = isinstance(value, str) or (type(value) is int and line.endswith(f"={value}"))
    return override if plain or override.is_delete() else hydra_internals.respelt(override, spelling.mark)


def parse_axis(line: str, options: Callable[[str], list[str]]) -> Axis:
    """Parse one override into an axis of a grid. `options(group)` lists a config group, for `glob`."""
    override = parse(line)
    key, value = override.key_or_group, override.value()
    if override.is_hydra_override():
        raise BadInput(hydra_refusal(key))
    if key.startswith("env.") and not override.is_delete():  # every variable is new, so `+` is implied
        override = parse("++" + line.lstrip("+"))
    if isinstance(value, Glob) and (names := value.filter(options(key))):
        return parse_axis(f"{override.get_key_element()}={','.join(names)}", options)
    if override.is_interval_sweep():
        raise BadInput(f"{line}: an interval has no end of values; list them, or use range()")

    if isinstance(value, RangeSweep):
        span, step = Decimal(str(value.stop)) - Decimal(str(value.start)), Decimal(str(value.step))
        size = max(math.ceil(span / step), 0) if step and span.is_finite() else 0
        if (names := options(key)) and size > len(names):
            raise BadInput(f"{line} is not a choice; there are: {', '.join(names)}")
    elif isinstance(value, Glob):
        size = 0
    else:
        size = len(list(override.sweep_iterator())) if override.is_sweep_override() else 1
    if not size:
        raise BadInput(f"{line} has no values")
    return Axis(override, size)
