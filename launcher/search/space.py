"""This module finds what `tune` may vary: the keys that the user lists, and those that declare a range."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from launcher.config.overrides import Grid, parse
from launcher.search.trials import Lines, Planner
from results.store.records import Point
from results.store.traits import Kind
from workloads.config import Field, PointConfig

# The index of a value in each dimension, or None where the chosen method does not take that key.
Setting = tuple[int | None, ...]


class Order(Enum):
    """An Order says what is known of a key's values before any of them has run."""

    NONE = auto()
    NUMBERS = auto()  # they ascend
    LOSS = auto()  # each loses more quality than the one before it, in order to be faster
    METHODS = auto()  # the first turns a lossy method off, and the others are unrelated


@dataclass(frozen=True)
class Dimension:
    """A Dimension is one key of the search, with an override for each of its values."""

    key: str
    lines: Lines
    order: Order = Order.NONE
    lossy: bool = False
    # For a key within a config group: the overrides that choose a method which takes this key.
    only_under: frozenset[str] | None = None
    switch: bool = False  # whether its first value turns a lossy method off, and the others choose one
    may_slow: bool = False  # whether its methods pay only on some models and sizes

    def is_gentler(self, index: int | None, other: int | None) -> bool:
        """Return whether the first value is known to lose no more quality than the second."""
        if index is None or other is None or index == other:
            return True  # where a method lacks this key, the dimension of the method decides
        if self.order == Order.METHODS:
            return index == 0
        return self.order == Order.LOSS and index < other


@dataclass(frozen=True)
class Space:
    """A Space is the grid of settings that `tune` searches."""

    dimensions: Sequence[Dimension]

    @cached_property
    def settings(self) -> list[Setting]:
        """Return every distinct setting. The first takes the first value of each key."""
        indices = itertools.product(*(range(len(dimension.lines)) for dimension in self.dimensions))
        return list(dict.fromkeys(map(self.canonical, indices)))

    def canonical(self, indices: Sequence[int]) -> Setting:
        """Return the setting with these values, less the keys that its methods do not take."""
        chosen = set(self.lines(tuple(indices)))
        return tuple(
            index if dimension.only_under is None or dimension.only_under & chosen else None
            for dimension, index in zip(self.dimensions, indices, strict=True)
        )

    def alone(self, position: int, index: int) -> Setting:
        """Return the plainest setting that has this value in one dimension."""
        return self.canonical([index if other == position else 0 for other in range(len(self.dimensions))])

    def methods(self, setting: Setting) -> set[tuple[int, int]]:
        """Return the dimension and the value of each lossy method that a setting turns on."""
        values = enumerate(setting)
        return {(position, index) for position, index in values if index and self.dimensions[position].switch}

    def without(self, setting: Setting, position: int) -> Setting:
        """Return the setting with the method of one dimension turned off."""
        return self.canonical([0 if other == position else index or 0 for other, index in enumerate(setting)])

    def lines(self, setting: Setting) -> Lines:
        pairs = zip(self.dimensions, setting, strict=True)
        return tuple(dimension.lines[index] for dimension, index in pairs if index is not None)

    def is_gentler(self, setting: Setting, other: Setting) -> bool:
        """Return whether the first setting is known to be no lossier than the second."""
        return all(map(Dimension.is_gentler, self.dimensions, setting, other))


def declared_fields() -> dict[str, Field]:
    """Return the top-level keys that declare a range to search."""
    return {name: field for name, field in PointConfig.FIELDS.items() if field.search}


def declared_lines(key: str, field: Field, planner: Planner) -> Lines:
    """Return an override for each value in a key's declared range, with its default first."""
    assert field.search
    if field.section:
        off = field.section.FIELDS["name"].default
        values: Sequence[Any] = sorted(planner.composer.options(key), key=lambda name: name != off)
    else:
        values = field.search.values or field.choices
    return tuple(f"{key}={value}" for value in values)


def dimensions(
    planner: Planner, listed: Grid, first: Point, worth_trying: Callable[[Field, str], bool]
) -> list[Dimension]:
    """Return a dimension for each key in `listed`, and for each lossy method that the user left open.

    `first` is the point with the first of all listed values. `worth_trying` judges an override of a method.
    """
    planner = planner.with_fixed(axis.first() for axis in listed.values())
    choices = {key: tuple(axis.choices()) for key, axis in listed.items()}
    found: list[Dimension] = []
    for key, field in declared_fields().items():
        if first.key(key).kind != Kind.LOSSY:
            continue
        given = next((name for name in (key, f"{key}.name") if name in planner.fixed), None)
        if given:
            lines = choices.pop(given, (planner.fixed[given].first(),))
        else:
            off, *others = declared_lines(key, field, planner)
            lines = (off, *(line for line in others if worth_trying(field, line)))
        if field.section:
            method, *inner = _group_dimensions(planner, key, field, lines, choices)
        else:
            method, inner = _ordered_by_declaration(key, field, lines), []
        assert field.search
        has_off = method.order == Order.METHODS or parse(method.lines[0]).value() == field.default
        found += [replace(method, switch=has_off, may_slow=field.search.needs_gpu), *inner]
    found += [_listed_dimension(planner, key, lines, first) for key, lines in choices.items()]
    return [dimension for dimension in found if dimension.lines]


def _group_dimensions(
    planner: Planner, key: str, field: Field, lines: Lines, choices: dict[str, Lines]
) -> Iterator[Dimension]:
    """Yield the dimension that chooses a group's method, and one for each of its keys that is searched.

    The keys that are yielded are removed from `choices`.
    """
    assert field.section
    configs = {line: planner.points([line])[0].config[key] for line in lines}
    off = field.section.FIELDS["name"].default
    ordered = tuple(sorted(lines, key=lambda line: configs[line]["name"] != off))
    has_off = configs[ordered[0]]["name"] == off
    yield Dimension(key, ordered, Order.METHODS if has_off else Order.NONE, lossy=True)
    for name, inner in field.section.FIELDS.items():
        path = f"{key}.{name}"
        if path in choices:
            values = choices.pop(path)
        elif inner.search and path not in planner.fixed:
            values = declared_lines(path, inner, planner)
        else:
            continue
        if takers := frozenset(line for line in lines if configs[line].get(name) is not None):
            yield _ordered_by_declaration(path, inner, values, takers)


def _ordered_by_declaration(
    key: str, field: Field, lines: Lines, only_under: frozenset[str] | None = None
) -> Dimension:
    """Return the dimension of a lossy key, whose values go in the direction of its declared range."""
    values = _values(lines)
    if field.search and field.search.values and _are_numbers(values):
        descending = field.search.values[0] > field.search.values[-1]
        ordered = sorted(lines, key=values.__getitem__, reverse=descending)
    elif field.search and set(values.values()) <= set(field.choices):
        ordered = sorted(lines, key=lambda line: field.choices.index(values[line]))
    else:
        return Dimension(key, lines, Order.NONE, True, only_under)
    return Dimension(key, tuple(ordered), Order.LOSS, True, only_under)


def _listed_dimension(planner: Planner, key: str, lines: Lines, first: Point) -> Dimension:
    """Return the dimension of a listed key that belongs to no method."""
    values = _values(lines)
    reference = planner.request.reference.get(key)
    lossy = reference is not None or first.key(key).kind == Kind.LOSSY
    if not _are_numbers(values):
        return Dimension(key, lines, Order.NONE, lossy)
    ascending = tuple(sorted(lines, key=values.__getitem__))
    standard = reference.override.value() if reference else None
    if isinstance(standard, int | float):
        if standard <= min(values.values()):
            return Dimension(key, ascending, Order.LOSS, lossy)
        if standard >= max(values.values()):
            return Dimension(key, ascending[::-1], Order.LOSS, lossy)
    return Dimension(key, ascending, Order.NUMBERS, lossy)


def _values(lines: Lines) -> dict[str, Any]:
    return {line: parse(line).value() for line in lines}


def _are_numbers(values: dict[str, Any]) -> bool:
    return all(type(value) in (int, float) for value in values.values())
