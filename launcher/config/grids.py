"""From a command line to the overrides of each point, and the settings of the sweep as a whole."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from launcher.config import experiment, spelling
from launcher.config.compose import Composer, readable_errors
from launcher.config.limits import DEEPEST, FileLimits, SizeLimits, looks_oversized
from launcher.config.overrides import Axis, Grid, grid_size, parse, parse_axis, parse_spelt, quoting_hint
from launcher.config.schema import LAUNCHERS, SWEEP_KEYS, LayoutRequest, Settings
from results.forecast import real_sweep
from workloads.spec import BadInput, require_at_least

REFERENCE_PREFIX = "reference."


@dataclass(frozen=True)
class Request:
    grids: list[Grid]
    settings: Settings
    notes: list[str]
    reference: Grid = field(default_factory=dict)  # what `+reference.KEY=VALUE` gives, by KEY

    def points(self) -> Iterator[tuple[str, ...]]:
        for grid in self.grids:
            yield from itertools.product(*(axis.choices() for axis in grid.values()))

    def suspects(self) -> Iterator[list[str]]:
        """For each axis with a value that looks over its limit, the first point that has it."""
        for grid in self.grids:
            for key, axis in grid.items():
                if line := next((one for one in axis.choices() if looks_oversized(self.settings, one)), None):
                    yield [line if name == key else other.first() for name, other in grid.items()]

    def require_room_for(self, points: int) -> None:
        if points > self.settings.max_points:
            raise BadInput(
                f"the sweep has {points:,} points, over the limit of {self.settings.max_points:,}; "
                f"raise it with max_points={points}"
            )


def read_request(composer: Composer, lines: Sequence[str], multirun: bool) -> Request:
    typed = _grid(composer, lines)
    for axis in typed.values():
        if axis.override.is_sweep_override() and not multirun:
            text = f", or, {_as_one_text(axis)}" if _is_prose(axis) else ""
            raise BadInput(f"{axis.override.input_line} lists several values: add -m to sweep them{text}")
    notes = [
        f"{axis.key} was split at its commas into {axis.size} values; {_as_one_text(axis)}"
        for axis in typed.values()
        if _is_prose(axis)
    ]
    last = {parse(line).key_or_group: line for line in lines}
    notes += [
        f"{key} is given more than once, and only the last counts"
        for key in dict.fromkeys(parse(line).key_or_group for line in lines if line not in last.values())
    ]

    composer.file_limits = _file_limits(typed)
    grids = [typed]
    if chosen := typed.pop("experiment", None):
        names = [str(spelling.as_text(parse_spelt(line).value())) for line in chosen.choices()]
        files = [experiment.read(name, composer.directories, composer.file_limits) for name in names]
        grids = [_grid(composer, grid) for file in files for grid in file]
        grids = [(_for_real(grid) if _value(typed, "forecast") else grid) | typed for grid in grids]
    grids = [part for grid in grids for part in _with_sweep_params(composer, grid)]
    reference = _take_reference(grids, composer.options)
    request = Request(grids, _settings(composer, grids), notes, reference)
    request.require_room_for(sum(map(grid_size, grids)))
    return request


def _grid(composer: Composer, lines: Sequence[str]) -> Grid:
    axes = (parse_axis(line, composer.options) for line in lines)
    return {axis.key: axis for axis in axes}  # as in Hydra, the last mention of a key wins


def _with_sweep_params(composer: Composer, grid: Grid) -> list[Grid]:
    """Put the `hydra.sweeper.params` of the chosen files under a grid, which splits if they differ."""
    groups = [axis for axis in grid.values() if axis.key in composer.groups]
    params = {
        choices: tuple(composer.sweep_params(choices))
        for choices in itertools.product(*(axis.choices() for axis in groups))
    }
    if len(alike := set(params.values())) == 1:
        return [_grid(composer, alike.pop()) | grid]
    return [_grid(composer, lines) | grid | _grid(composer, choices) for choices, lines in params.items()]


def _file_limits(typed: Grid) -> FileLimits:
    limits = FileLimits({key: _value(typed, key) for key in FileLimits.FIELDS if key in typed})
    for key, value in limits.items():
        if type(value) is not int or value < 1:
            raise BadInput(f"{typed[key].override.input_line} must be one whole number, 1 or more")
    if limits.max_nesting > DEEPEST:
        raise BadInput(f"max_nesting={limits.max_nesting} is out of range: the most is {DEEPEST}")
    return limits


def _as_one_text(axis: Axis) -> str:
    key, _, text = str(axis.override.input_line).partition("=")
    return quoting_hint(key, text)


def _value(grid: Grid, key: str) -> object:
    return grid[key].override.value() if key in grid else None


def _measures(launcher: object) -> bool:
    return str(launcher) not in LAUNCHERS or LAUNCHERS[str(launcher)].MEASURED


def _for_real(grid: Grid) -> Grid:
    """An experiment that makes a forecast also describes the real sweep, less the forecast's own keys."""
    if _measures(_value(grid, "launcher")):
        return grid
    return {key: axis for key, axis in grid.items() if not real_sweep.is_forecast_only(key)}


def _is_prose(axis: Axis) -> bool:
    """Whether a comma that splits this value was perhaps meant as part of it."""
    if not axis.override.is_choice_sweep():
        return False
    unquoted = [value for value in axis.override.sweep_iterator() if isinstance(value, str)]
    return any(" " in value or axis.key.endswith("prompt") for value in unquoted)


def _settings(composer: Composer, grids: list[Grid]) -> Settings:
    for key in (*SWEEP_KEYS, "launcher"):
        axes = [grid.get(key) for grid in grids]
        if any(a and a.size > 1 for a in axes) or len({a and a.override.input_line for a in axes}) > 1:
            raise BadInput(f"{key} belongs to the whole sweep, and takes one value")
    first = composer.compose([axis.first() for axis in grids[0].values()])
    with readable_errors():
        settings = Settings({key: first[key] for key in SWEEP_KEYS})
        measures = _measures(first.launcher.name)
    require_at_least(settings, 1, "best", *SizeLimits.FIELDS)
    for key in FileLimits.FIELDS:
        if settings[key] != getattr(composer.file_limits, key):
            raise BadInput(f"{key} bounds the files themselves, so give it on the command line")
    if settings.forecast is None and settings.best is not None:
        raise BadInput(f"best={settings.best} needs a forecast to choose by: add forecast=DIR")
    if settings.forecast is not None and not measures:
        raise BadInput(
            "forecast=DIR chooses what a real sweep runs; leave out either it or launcher=forecast"
        )
    return settings


def _take_reference(grids: list[Grid], options: Callable[[str], list[str]]) -> Grid:
    """Remove these overrides from the grids, and return them without their prefix."""
    reference: Grid = {}
    for name in dict.fromkeys(
        name for grid in grids for name in grid if f"{name}.".startswith(REFERENCE_PREFIX)
    ):
        first, *others = (grid.pop(name, None) for grid in grids)
        key, line = name.removeprefix(REFERENCE_PREFIX), first and str(first.override.input_line)
        if (
            not (first and line)
            or first.size > 1
            or any(line != (a and a.override.input_line) for a in others)
        ):
            raise BadInput(f"{name} belongs to the whole sweep, and takes one value")
        if key == name or first.override.is_delete():
            raise BadInput(f"{line}: give each of the reference's keys as +reference.KEY=VALUE")
        if key.partition(".")[0] in LayoutRequest.FIELDS:
            raise BadInput(f"{line}: a reference always runs on one rank, so it takes no layout")
        if key in (*SWEEP_KEYS, "workload", "launcher", "experiment"):
            raise BadInput(f"{line}: a reference cannot have its own {key}")
        adds = first.override.is_force_add() or any(_adds(grid, key) for grid in grids)
        reference[key] = parse_axis(f"{'++' * adds}{key}={line.partition('=')[2]}", options)
    return reference


def _adds(grid: Grid, key: str) -> bool:
    return key in grid and str(grid[key].override.input_line).startswith("+")
