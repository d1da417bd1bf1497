"""This module reduces the values that a program reports to one cell each, over steps, ranks and repeats."""

import re
import statistics
from array import array
from collections.abc import Sequence

from results.store.records import Cell
from results.store.traits import Objective
from results.units import listed, seconds
from workloads.base import Wrong
from workloads.script.columns import LATENCY, PEAK, WALL
from workloads.script.errors import ScriptError
from workloads.script.quantities import Reader, Value, is_not_finite
from workloads.script.spec import Reduce, ScriptSpec

Figures = dict[str, Value]  # the values that one rank reported, by column

_LEAST_PEAK_BYTES = 10**6  # no process is smaller
# A best loss starts at infinity, and a scale or a setting is no loss.
_NO_LOSS = r"best|scale|config|limit|threshold|(?<![a-z])(max|min)(?![a-z])"
_LOSS = re.compile(rf"^(?!.*({_NO_LOSS}))(.*[\W_])?loss(es)?([\W_]|$)", re.I)
_VERDICT = re.compile(r"(^|[\W_])passed$", re.I)


class Series:
    """A Series collects the values that one rank reports for a column in one run, and reduces them to one."""

    def __init__(self, column: str, keys: ScriptSpec) -> None:
        self.column = column
        self.reader = Reader.of(column, keys.unit_of(column))
        self.keeps_last = keys.reduce == Reduce.LAST and column != PEAK
        self.count = 0
        self.last = Value(None)
        self._is_verdict = bool(_VERDICT.search(column))
        self._skipped = 0 if column == PEAK else keys.skip_steps
        self._first: list[Value] = []  # the values that the median skips
        self._numbers = array("d")
        self._text = Value(None)  # the last value that was not a number
        self._all_have_units = True

    def add(self, value: Value) -> None:
        if self._is_verdict and _fails(self.column, self.last.cell):
            return  # no later check makes up for one that failed
        self.count += 1
        self.last = value
        if self.keeps_last:
            return
        if self.count <= self._skipped:
            self._first.append(value)
        elif is_number(value.cell):
            self._numbers.append(float(value.cell or 0))
            self._all_have_units &= value.has_unit
        elif self._numbers or value.cell != "inf":  # a loss may be infinite until it is first measured
            self._text = value

    def extend(self, later: "Series") -> None:
        """Add the values of a process that took this one's place."""
        numbers = (Value(number, later._all_have_units) for number in later._numbers)
        for value in (later.last,) if self.keeps_last else (*later._first, *numbers, later._text):
            if value.cell is not None:
                self.add(value)

    def value(self) -> Value:
        """Return the last value, the median or the largest, as the column and `workload.reduce` ask."""
        if self.keeps_last or self.count == 1 or _fails(self.column, self.last.cell):
            return self.last
        if self._text.cell is not None:
            return self._text
        if self._numbers:
            reduce = max if self.column == PEAK else statistics.median
            return Value(reduce(self._numbers), self._all_have_units)
        if not is_number(self.last.cell):
            return self.last
        raise ScriptError(
            f"workload.skip_steps={self._skipped} leaves none of {self.column}'s {self.count} values"
        )


def reduced(series_by_column: dict[str, Series]) -> Figures:
    """Reduce each of one rank's series to its value."""
    return {column: series.value() for column, series in series_by_column.items()}


class Runs:
    """Runs holds the cells of a point's runs so far, and the reasons why any were withheld."""

    def __init__(self, keys: ScriptSpec) -> None:
        self.keys, self.objective = keys, keys.ranked_by()
        self.cells: list[dict[str, Cell]] = []
        self._faults: list[dict[str, str]] = []  # why each run lacks a column
        self.withheld: dict[str, str] = {}  # why the row lacks a column

    def add(self, ranks: Sequence[Figures]) -> dict[str, Cell]:
        """Combine the figures of one run's ranks. Most programs print from one only, not always the first."""
        wall_s = max(float(figures[WALL].cell or 0) for figures in ranks if WALL in figures)
        reported = (column for figures in ranks for column in figures if column != WALL)
        cells: dict[str, Cell] = {}
        faults: dict[str, str] = {}
        for column in dict.fromkeys([*self.keys.patterns, *reported]):
            values = [figures[column] for figures in ranks if column in figures]
            if not values:
                pattern = self.keys.patterns[column]
                raise ScriptError(f"workload.patterns.{column} matched no rank's output: {pattern}")
            problems = (self._fault(column, value, wall_s) for value in values)
            fault = next(filter(None, problems), "")
            if fault:
                if column == LATENCY or (self.objective and column == self.objective.column):
                    raise ScriptError(fault)
                faults[column] = fault
            elif column in (LATENCY, PEAK):
                cells[column] = max(float(value.cell or 0) for value in values)
            else:
                by_rank = [value.cell for value in values]
                failed = [cell for cell in by_rank if is_not_finite(cell) or _fails(column, cell)]
                cells[column] = failed[0] if failed else by_rank[0]
        cells[WALL] = wall_s
        if self.objective:
            _score(self.objective, cells)
        for column, cell in cells.items():
            if _fails(column, cell):
                raise Wrong(f"the program reports {column}={cell} in run {len(self.cells) + 1}")
        self.cells.append(cells)
        self._faults.append(faults)
        return cells

    def _fault(self, column: str, value: Value, wall_s: float) -> str:
        """Return why a value cannot be used in its column, or an empty string if it can."""
        cell = value.cell
        if column in self.keys.patterns:
            found = f"workload.patterns.{column} matched {cell!r}"
        else:
            found = f"workload.metrics gives {column} as {cell!r}"
        if column not in (LATENCY, PEAK):
            is_unread = isinstance(cell, str) and not is_not_finite(cell)
            has_unit = Reader.of(column, self.keys.unit_of(column)).unit
            return f"{found}, which is not a number in a known unit" if is_unread and has_unit else ""
        amount = float(cell or 0) if is_number(cell) else 0
        if not 0 < amount < 2**63:
            return f"{found}, which is not a number above 0 in a known unit"
        if not value.has_unit and column == LATENCY and amount > wall_s:
            return (
                f"{found} with no unit, and the whole run took {seconds(wall_s)}; "
                f"give the unit, as in +workload.units.{column}=ms"
            )
        if not value.has_unit and column == PEAK and amount < _LEAST_PEAK_BYTES:
            return (
                f"{found} with no unit, which is too few bytes for a process; "
                f"give the unit, as in +workload.units.{column}=GiB"
            )
        return ""

    def over_repeats(self, repeats: int) -> dict[str, Cell]:
        """Return one cell for each column of the last `repeats` runs."""
        runs = self.cells[-repeats:]
        columns = {}
        self.withheld = {column: fault for run in self._faults[-repeats:] for column, fault in run.items()}
        for column in dict.fromkeys(column for cells in runs for column in cells):
            cells = [run[column] for run in runs if column in run]
            if len(cells) == len(runs):
                columns[column] = self._over_repeats(column, cells)
                continue
            self.withheld.setdefault(column, f"only {len(cells)} of {len(runs)} repeats gave it")
            if column in (LATENCY, PEAK):  # the other repeats' are recorded already
                raise ScriptError(f"{column} cannot be used: {self.withheld[column]}")
        return columns

    def _over_repeats(self, column: str, cells: list[Cell]) -> Cell:
        if len(set(cells)) == 1:
            return cells[-1]
        if all(map(is_number, cells)):
            return statistics.median(float(cell or 0) for cell in cells)
        if all(isinstance(cell, str) and not is_not_finite(cell) for cell in cells):
            return cells[-1]  # such as a date or a run's name
        self.withheld[column] = f"its repeats gave {listed([*map(str, cells)], 6)}"
        return None

    def scores(self, repeats: int) -> list[float]:
        """Return the objective's value in each of the last `repeats` runs."""
        assert self.objective
        return [_score(self.objective, cells) for cells in self.cells[-repeats:]]


def is_number(cell: object) -> bool:
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _fails(column: str, cell: Cell) -> bool:
    """Return whether a cell shows that the run went wrong: its loss diverged, or one of its checks failed."""
    if _LOSS.search(column):
        return is_not_finite(cell)
    return bool(_VERDICT.search(column)) and str(cell).lower() == "false"


def _score(objective: Objective, cells: dict[str, Cell]) -> float:
    """Return the objective's value in one run. Raise `ScriptError` if the run gave no number for it."""
    name = objective.column
    if name not in cells:
        raise ScriptError(f"workload.objective names {name}, but the run gave only {listed([*cells], 12)}")
    value = cells[name]
    if not is_number(value):
        raise ScriptError(f"workload.objective names {name}, which is {value!r} and not a number")
    return float(value or 0)
