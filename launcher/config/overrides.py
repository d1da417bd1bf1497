"""This module parses overrides in Hydra's grammar, such as `degree=1,2,4`, into the axes of a grid."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from launcher.config import hydra_internals, hydra_keys, spelling
from results.keys import flatten
from results.store.records import one_line
from results.store.secrets import is_secret
from workloads.spec import BadInput

_PARSER = OverridesParser.create()
_OPEN_MAPPINGS = ("env.", "tags.", "hydra.launcher.additional_parameters")  # in these, `+` is implied
_ENV_SET = "hydra.job.env_set."

_INTERPOLATION = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"  # up to three levels deep
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_BARE_ITEM = rf"""(?<=[\[,])((?:{_INTERPOLATION}|[^][,'"{{}}\\])+)(?=[,\]])"""
# Only a bare item of a list is captured. The other two are matched so that the search skips them.
_LIST_ITEM = re.compile(f"{_QUOTED}|{_BARE_ITEM}|{_INTERPOLATION}")


@dataclass(frozen=True)
class Axis:
    """An Axis is one override and the number of its values, which is known before they are listed."""

    override: Override
    size: int

    @property
    def key(self) -> str:
        return self.override.key_or_group

    def choices(self) -> Iterator[str]:
        """Yield a single-valued override for each value of the axis."""
        if not self.override.is_sweep_override():
            return iter([str(self.override.input_line)])
        key = self.override.get_key_element()
        return (f"{key}={value}" for value in self._as_typed.sweep_string_iterator())

    def first(self) -> str:
        """Return the override for the first value. This is quick even for a huge shuffled range."""
        values = self.override.value()
        if isinstance(values, RangeSweep):
            return f"{self.override.get_key_element()}={values.start}"
        return next(self.choices())

    @cached_property
    def _as_typed(self) -> Override:
        return hydra_internals.respelt(self.override, lambda text, value: text)


Grid = dict[str, Axis]


def grid_size(grid: Grid) -> int:
    return math.prod(axis.size for axis in grid.values())


def values_by_key(overrides: Iterable[Override]) -> dict[str, Any]:
    """Return the values that the overrides set, by dotted key. A mapping counts as the keys in it."""
    return flatten({override.key_or_group: override.value() for override in overrides})


def quoting_hint(key: str, text: str = "a cat, sitting") -> str:
    """Return advice on quoting `text`, with an override that can be pasted into a shell."""
    if is_secret(key):  # once quoted, its value could no longer be found and hidden
        return f"to keep a secret whole, export it and write '{key}=${{oc.env:{key.rpartition('.')[2]}}}'"
    word = f"{key}={QuotedString(text, Quote.single).with_quotes()}"
    for_shell = shlex.quote(word) if re.search(r'["$`!]|\\\\', word) else f'"{word}"'
    return f"to keep text whole, quote it for both the shell and Hydra: {for_shell}"


@cache
def parse(line: str) -> Override:
    """Parse one override, or raise `BadInput` with advice on how to write it."""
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
    # Hydra's grammar has no bare `=`, `(` or nested interpolation, so those are quoted for the user.
    if not value.startswith(("[", "{")):
        if "${" in value and "'" not in value and re.fullmatch(rf"(?:{_INTERPOLATION}|[\w./-])+", value):
            return parse(f"{key}='{value}'")
        culprit = f"the value of {key}" if is_secret(key) else line
        raise BadInput(f"{culprit} does not fit Hydra's grammar; {quoting_hint(key, value)}")
    quoted = _LIST_ITEM.sub(_quote_item, value)
    if quoted != value:
        return parse(f"{key}={quoted}")
    raise BadInput(
        f"{line} does not fit Hydra's grammar; in a list, quote each item: \"{key}=['--name','Ada\\'s']\"; "
        f"or, {quoting_hint(key, value)}"
    )


def _quote_item(found: re.Match[str]) -> str:
    item = (found[1] or "").strip()
    needs_no_quotes = re.fullmatch(r"[\w.+-]*", item, re.ASCII)
    return found[0] if needs_no_quotes or "'" in item else f"'{item}'"


@cache
def parse_spelt(line: str) -> Override:
    """Parse one override, and mark its numbers and booleans so that `spelling` can keep them as typed."""
    override = parse(line)
    value = override.value()
    plain = isinstance(value, str) or (type(value) is int and line.endswith(f"={value}"))
    return override if plain or override.is_delete() else hydra_internals.respelt(override, spelling.mark)


def parse_axis(line: str, options: Callable[[str], list[str]]) -> Axis:
    """Parse one override into an axis of a grid. `options(group)` lists a config group, for `glob`."""
    override = parse(line)
    key, value = override.key_or_group, override.value()
    if key.startswith(_ENV_SET):
        return parse_axis(line.replace(_ENV_SET, "env.", 1), options)
    if override.is_hydra_override() or key == "hydra":
        if not (key.startswith("hydra/") or hydra_keys.is_kept(key)):
            raise BadInput(hydra_keys.refusal(key))
        if override.is_sweep_override():
            raise BadInput(
                f"{key} cannot be swept, as in Hydra; sweep our key for it, such as launcher.partition, "
                f"or, {quoting_hint(key, line.partition('=')[2])}"
            )
    if key.startswith(_OPEN_MAPPINGS) and not override.is_delete():
        override = parse("++" + line.lstrip("+"))
    if isinstance(value, Glob):
        names = value.filter(options(key))
        if names:
            return parse_axis(f"{override.get_key_element()}={','.join(names)}", options)
    if override.is_interval_sweep():
        raise BadInput(f"{line}: an interval has infinitely many values; list them, or use range()")

    if isinstance(value, RangeSweep):
        span, step = Decimal(str(value.stop)) - Decimal(str(value.start)), Decimal(str(value.step))
        size = max(math.ceil(span / step), 0) if step and span.is_finite() else 0
        names = options(key)
        if names and size > len(names):
            raise BadInput(f"{line} is not a choice; there are: {', '.join(names)}")
    elif isinstance(value, Glob):
        size = 0
    else:
        size = len(list(override.sweep_iterator())) if override.is_sweep_override() else 1
    if not size:
        raise BadInput(f"{line} has no values")
    return Axis(override, size)
