"""This module defines what a workload and a backend declare about their points.

The plan stores these declarations, so a sweep can be read without importing its workload.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar


class Kind(StrEnum):
    """A Kind says what it means when two points differ in a config key."""

    WORK = "work"  # they compute different things
    METHOD = "method"  # they compute the same thing in different ways
    LOSSY = "lossy method"  # they compute nearly the same thing, and one trades quality for speed
    TIMING = "timing"  # they compute the same thing in the same way, but time it differently
    PLACE = "place"  # they run on different resources


class Match(StrEnum):
    """A Match says when `compare` needs the points of two sweeps to agree in a config key."""

    ALWAYS = "always"
    IF_SWEPT = "if swept"
    NEVER = "never"


@dataclass(frozen=True)
class Key:
    """A Key declares how a config key is treated. It also covers the undeclared keys under that key."""

    kind: Kind
    match: Match = Match.IF_SWEPT
    per_job: bool = False  # it is fixed as ranks start, so points that differ in it cannot share them
    affects_forecast: bool = True
    column: bool = True  # whether a key of the task is in results.csv even when it is not swept
    plain: tuple[str | int | bool | None, ...] = ()  # the values that a reference prefers, the plainest first
    checked_apart: bool = False  # it may change the output, so rows are checked only within one value

    @property
    def competes(self) -> bool:
        """Return whether rows that differ only in this key are ranked against each other."""
        return self.kind not in (Kind.WORK, Kind.PLACE)


@dataclass(frozen=True)
class Rate:
    """A Rate names the column that holds a workload's throughput, such as tokens per second."""

    column: str
    heading: str  # in a table
    title: str  # over a chart


@dataclass(frozen=True)
class Objective:
    """An Objective names the column that ranks a workload's rows in place of their latency."""

    column: str
    maximise: bool

    INTERVAL: ClassVar = ("objective_low", "objective_high")  # the columns that bound its median


@dataclass(frozen=True)
class Traits:
    """Traits hold all that a reader of a sweep must know about one workload and its backend."""

    keys: dict[str, Key] = field(default_factory=dict)  # by dotted name

    # From the workload.
    ranked: bool = True  # whether its latency is a result, so that rows win and regress by it
    rate: Rate | None = None  # shown beside the latency
    columns_shown: int = 3  # how many of the workload's numeric columns a table shows
    checks_table: str | None = None  # its table of hardware checks, which the report charts

    # From the backend.
    measured: bool = True  # if not, one process stands for all ranks, and records figures but no timings
    program: str | None = None  # the function that a rank runs in place of timing the workload

    # From the config.
    objective: Objective | None = None

    # The declared default of each key, nested as a config is. `alignment` gives them to older plans.
    defaults: dict[str, Any] = field(default_factory=dict)


def declared(keys: Mapping[str, Key], name: str) -> Key:
    """Return the declaration of a dotted key, or of the nearest key above it.

    An undeclared key is taken to be part of the task.
    """
    while name and name not in keys:
        name = name.rpartition(".")[0]
    return keys.get(name, _UNKNOWN)


_UNKNOWN = Key(Kind.WORK)
