"""This module reads a command line into grids of overrides and the settings of the whole sweep."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from omegaconf import DictConfig, OmegaConf

from launcher.config import experiment, hydra_keys, spelling
from launcher.config.compose import Composer
from launcher.config.errors import readable_errors
from launcher.config.limits import DEEPEST, FileLimits, SizeLimits, looks_oversized
from launcher.config.overrides import Axis, Grid, grid_size, parse, parse_axis, parse_spelt, quoting_hint
from launcher.config.schema import LAUNCHERS, SWEEP_KEYS, LayoutRequest, Settings
from results.forecast import real_sweep
from results.keys import flatten
from workloads.spec import BadInput, require_at_least

REFERENCE_PREFIX = "reference."
FOLDER_KEYS = ("out", "hydra.sweep.dir", "hydra.run.dir")
NOT_INHERITED = (*FOLDER_KEYS, "append", "dry_run")  # by a command that builds on a stored one


@dataclass(frozen=True)
class Request:
    """A Request is what a command line asks for: some grids of points, and the settings of the sweep."""

    grids: list[Grid]
    settings: Settings
    notes: list[str]
    reference: Grid = field(default_factory=dict)  # the overrides of `+reference.KEY=VALUE`, by KEY
    experiment_keys: Sequence[str] = ()  # the keys in which the chosen Hydra experiments differ

    def points(self) -> Iterator[tuple[str, ...]]:
        """Yield the overrides of each point, with one value for each key."""
        for grid in self.grids:
            yield from itertools.product(*(axis.choices() for axis in grid.values()))

    def oversized_points(self) -> Iterator[tuple[str, ...]]:
        """Yield one point for each axis that has a value which seems to be over its limit."""
        for grid in self.grids:
            for key, axis in grid.items():
                oversized = (line for line in axis.choices() if looks_oversized(self.settings, line))
                for line in itertools.islice(oversized, 1):
                    yield tuple(line if name == key else other.first() for name, other in grid.items())

    def require_room_for(self, points: int) -> None:
        """Raise `BadInput` if a sweep of this many points is over `max_points`."""
        if points > self.settings.max_points:
            raise BadInput(
                f"the sweep has {points:,} points, over the limit of {self.settings.max_points:,}; "
                f"raise it with max_points={points}"
            )


def read_request(composer: Composer, lines: Sequence[str], multirun: bool) -> Request:
    """Return the request that the overrides of a command line make. `multirun` is Hydra's `-m`."""
    ignored = [line for line in lines if hydra_keys.is_ignored(parse(line).key_or_group)]
    typed = _grid(composer, [line for line in lines if line not in ignored])
    notes = [f"{parse(line).key_or_group} has no effect in shardsweep" for line in ignored]
    notes += _notes_on_slips(lines, typed)

    composer.file_limits = _file_limits(typed)
    grids = []
    for grid in _with_experiments(composer, typed):
        grids += _with_sweep_params(composer, grid)
    reference = _take_reference(composer, grids)
    _require_one_value(grids)

    first = composer.compose([axis.first() for axis in grids[0].values()])
    with readable_errors():
        multirun = multirun or str(first.hydra.mode).upper() == "MULTIRUN"
    if not multirun:
        _require_no_sweep(typed)
    settings = _settings(composer, first)
    settings.out = _out(first, typed, multirun)
    request = Request(grids, settings, notes, reference, _experiment_keys(composer, grids))
    request.require_room_for(sum(map(grid_size, grids)))
    return request


def _grid(composer: Composer, lines: Sequence[str]) -> Grid:
    axes = (parse_axis(line, composer.options) for line in lines)
    return {axis.key: axis for axis in axes}  # as in Hydra, the last mention of a key wins


def _value(grid: Grid, key: str) -> object:
    return grid[key].override.value() if key in grid else None


def _notes_on_slips(lines: Sequence[str], typed: Grid) -> list[str]:
    """Return a note for each sentence that was split at its commas, and for each key that is repeated."""
    notes = []
    for axis in filter(_is_prose, typed.values()):
        notes.append(f"{axis.key} was split at its commas into {axis.size} values; {_quoting_hint(axis)}")
    last_lines = {parse(line).key_or_group: line for line in lines}
    repeated = [parse(line).key_or_group for line in lines if line not in last_lines.values()]
    for key in dict.fromkeys(repeated):
        notes.append(f"{key} is given more than once, and only the last counts")
    return notes


def _require_no_sweep(typed: Grid) -> None:
    for axis in typed.values():
        if axis.override.is_sweep_override():
            hint = f", or, {_quoting_hint(axis)}" if _is_prose(axis) else ""
            raise BadInput(f"{axis.override.input_line} lists several values: add -m to sweep them{hint}")


def _is_prose(axis: Axis) -> bool:
    """Return whether the commas that split an axis into values were probably meant as part of one text."""
    if not axis.override.is_choice_sweep():
        return False
    unquoted = [value for value in axis.override.sweep_iterator() if isinstance(value, str)]
    return any(" " in value or axis.key.endswith("prompt") for value in unquoted)


def _quoting_hint(axis: Axis) -> str:
    key, _, text = str(axis.override.input_line).partition("=")
    return quoting_hint(key, text)


def _file_limits(typed: Grid) -> FileLimits:
    limits = FileLimits({key: _value(typed, key) for key in FileLimits.FIELDS if key in typed})
    for key, value in limits.items():
        if type(value) is not int or value < 1:
            raise BadInput(f"{typed[key].override.input_line} must be one whole number, 1 or more")
    if limits.max_nesting > DEEPEST:
        raise BadInput(f"max_nesting={limits.max_nesting} is out of range: the most is {DEEPEST}")
    return limits


def _with_experiments(composer: Composer, typed: Grid) -> list[Grid]:
    """Return the grids of the chosen experiments, each with the command line's overrides on top."""
    if "experiment" not in typed:
        return [dict(typed)]
    others = {key: axis for key, axis in typed.items() if key != "experiment"}
    grids = []
    for choice in typed["experiment"].choices():
        name = str(spelling.as_text(parse_spelt(choice).value()))
        for lines in experiment.read(name, composer.directories, composer.file_limits):
            grid = _grid(composer, lines)
            if _value(typed, "forecast") and not _measures(_value(grid, "launcher")):
                # An experiment that makes a forecast also describes the real sweep that follows it.
                grid = {key: axis for key, axis in grid.items() if not real_sweep.is_forecast_only(key)}
            grids.append(grid | others)
    return grids


def _experiment_keys(composer: Composer, grids: list[Grid]) -> list[str]:
    """Return the keys in which the sweep's Hydra experiments differ, which the table needs as columns."""
    with_experiment = {grid["experiment"].first(): grid for grid in grids if "experiment" in grid}
    if len(with_experiment) < 2:
        return []
    configs = []
    for grid in with_experiment.values():
        config = composer.compose([axis.first() for axis in grid.values()])
        configs.append(flatten(OmegaConf.to_container(config)))
    keys: dict[str, None] = {}
    for left, right in itertools.combinations(configs, 2):
        for key in left | right:
            # The name of another model or workload already explains the rest of its keys.
            name = f"{key.partition('.')[0]}.name"
            is_explained = name in ("model.name", "workload.name") and left.get(name) != right.get(name)
            if left.get(key) != right.get(key) and not is_explained:
                keys[key] = None
    return list(keys)


def _with_sweep_params(composer: Composer, grid: Grid) -> list[Grid]:
    """Add the `hydra.sweeper.params` of the chosen files to a grid. It splits if the files differ in them."""
    groups = [axis for axis in grid.values() if composer.is_group(axis.key)]
    params = {}
    for choices in itertools.product(*(axis.choices() for axis in groups)):
        params[choices] = tuple(composer.sweep_params(choices))
    distinct = set(params.values())
    if len(distinct) == 1:
        return [_grid(composer, distinct.pop()) | grid]
    return [_grid(composer, lines) | grid | _grid(composer, choices) for choices, lines in params.items()]


def _measures(launcher: object) -> bool:
    return str(launcher) not in LAUNCHERS or LAUNCHERS[str(launcher)].MEASURED


def _require_one_value(grids: list[Grid]) -> None:
    """Raise `BadInput` if a key that belongs to the whole sweep has several values."""
    for key in (*SWEEP_KEYS, "launcher"):
        _only_axis(grids, key)
    for grid in grids:
        for key, axis in grid.items():
            if key.startswith("tags.") and axis.size > 1:
                raise BadInput(f"{key} is a label and makes no new point; {_quoting_hint(axis)}")


def _only_axis(grids: list[Grid], key: str) -> Axis | None:
    """Return the override that all grids have for a key, or raise `BadInput` if they differ in it."""
    axes = [grid.get(key) for grid in grids]
    lines = {axis and axis.override.input_line for axis in axes}
    if len(lines) > 1 or (axes[0] and axes[0].size > 1):
        raise BadInput(f"{key} belongs to the whole sweep, and takes one value")
    return axes[0]


def _settings(composer: Composer, first: DictConfig) -> Settings:
    with readable_errors():
        settings = Settings({key: first[key] for key in SWEEP_KEYS})
        measures = _measures(first.launcher.name)
    require_at_least(settings, 1, "best", *SizeLimits.FIELDS)
    for key in FileLimits.FIELDS:
        if settings[key] != getattr(composer.file_limits, key):
            raise BadInput(f"{key} limits the YAML files themselves, so give it on the command line")
    if settings.forecast is None and settings.best is not None:
        raise BadInput(f"best={settings.best} needs a forecast to choose by: add forecast=DIR")
    if settings.forecast is not None and not measures:
        raise BadInput(
            "forecast=DIR chooses what a real sweep runs; leave out either it or launcher=forecast"
        )
    return settings


def _out(first: DictConfig, typed: Grid, multirun: bool) -> str | None:
    """Return the sweep folder that `out` or one of Hydra's keys names. The command line overrides files."""
    hydra_dirs = ["hydra.sweep.dir", "hydra.run.dir"] if multirun else ["hydra.run.dir", "hydra.sweep.dir"]
    keys = ["out", *hydra_dirs]
    with readable_errors():
        folders = (OmegaConf.select(first, key) for key in [key for key in keys if key in typed] or keys)
        return next(filter(None, folders), None)


def _take_reference(composer: Composer, grids: list[Grid]) -> Grid:
    """Remove each `+reference.KEY=VALUE` from the grids, and return them as overrides of KEY."""
    all_keys = dict.fromkeys(itertools.chain.from_iterable(grids))
    reference: Grid = {}
    for name in [key for key in all_keys if f"{key}.".startswith(REFERENCE_PREFIX)]:
        axis = _only_axis(grids, name)
        assert axis
        for grid in grids:
            del grid[name]
        key, line = name.removeprefix(REFERENCE_PREFIX), str(axis.override.input_line)
        if key == name or axis.override.is_delete():
            raise BadInput(f"{line}: give each of the reference's keys as +reference.KEY=VALUE")
        if key.partition(".")[0] in LayoutRequest.FIELDS:
            raise BadInput(f"{line}: a reference always runs on one rank, so it takes no layout")
        if key in (*SWEEP_KEYS, "workload", "launcher", "experiment"):
            raise BadInput(f"{line}: a reference cannot have its own {key}")
        is_new_key = axis.override.is_force_add() or any(_adds(grid, key) for grid in grids)
        prefix = "++" if is_new_key else ""
        reference[key] = parse_axis(f"{prefix}{key}={line.partition('=')[2]}", composer.options)
    return reference


def _adds(grid: Grid, key: str) -> bool:
    return key in grid and str(grid[key].override.input_line).startswith("+")
