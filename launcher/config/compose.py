"""This module composes the config of each point with Hydra."""

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from launcher.config import (
    checkpoint_keys,
    config_files,
    declared_keys,
    errors,
    hydra_internals,
    hydra_keys,
    resolvers,
    schema,
    spelling,
)
from launcher.config.config_files import CONF
from launcher.config.limits import FileLimits, require_bounded_expansion
from launcher.config.overrides import parse, parse_spelt, values_by_key
from launcher.config.template import Template
from workloads.registry import SPECS
from workloads.spec import BadInput, Config

CONFIG_DIR_VARIABLE = "SHARDSWEEP_CONFIG_DIR"

_TEMPLATES_KEPT = 256
_BUILT_IN_NAMES = {"workload.name": list(SPECS), "launcher.name": list(schema.LAUNCHERS)}
# The values of these keys change how the rest is composed, so points that differ in them share no template.
_KEYS_THAT_STEER = ("model.name", *checkpoint_keys.SOURCES, *_BUILT_IN_NAMES)
_NEEDS_SUBMITIT = "the keys under hydra.launcher need hydra/launcher=submitit_slurm or submitit_local"


@dataclass(frozen=True)
class Composed:
    """This class holds one point's config, as a template that other points share and the point's values."""

    template: Template
    values: Config

    def resolve(self, changes: Config, only: Sequence[str] = ()) -> Config:
        """Return the resolved config with these changes. `only` limits it to some top-level keys."""
        with errors.readable_errors():
            return self.template.resolve(self.values | changes, only)


class Composer:
    """A Composer merges each choice of config groups once, and applies a point's values to a copy of that.

    Hydra works in the same two steps, but repeats the first, which is nearly all of the cost, for each point.
    It reads the user's `config_dirs`, then the folders in SHARDSWEEP_CONFIG_DIR, then the shipped configs.
    If `config_dirs` is None, it reads only the shipped configs.
    """

    def __init__(self, config_dirs: Sequence[str] | None = None, config_name: str | None = None) -> None:
        user_folders = [] if config_dirs is None else _user_folders(config_dirs)
        self.directories = [*user_folders, CONF]  # in the order in which they are searched
        self.config_name = (config_name or "config").removesuffix(".yaml").removesuffix(".yml")
        self.file_limits = FileLimits()
        # These two describe all of the points so far, for the notes under the plan.
        self.interpolations: set[str] = set()
        self.translations: dict[str, None] = {}

        setbase("1.3")
        setup_globals()
        schema.register()
        resolvers.register()
        self._loader = hydra_internals.config_loader(self.directories[::-1], self._read_file)
        hydra_keys.register_launchers()  # after the loader, which imports the real plugin if it is installed
        self.groups = set(self._loader.list_groups("")) - {"hydra", "schema"}
        self._options: dict[str, list[str]] = {}
        self._composed: dict[tuple[str, ...], tuple[DictConfig, list[str]]] = {}
        self._templates: dict[tuple[str, ...], Template] = {}

        primary_configs = self._loader.get_group_options("", ObjectType.CONFIG)
        if self.config_name not in primary_configs:
            hint = errors.suggestion(self.config_name, [name for name in primary_configs if name != "schema"])
            raise BadInput(f"--config-name {config_name} is not a file in a config folder; {hint}")

    def is_group(self, key: str) -> bool:
        return key in self.groups or key.startswith("hydra/")

    def options(self, group: str) -> list[str]:
        """Return the names of the files in a config group, or nothing if `group` is not one."""
        if self.is_group(group) and group not in self._options:
            self._options[group] = self._loader.get_group_options(group, ObjectType.CONFIG)
        return list(self._options.get(group, ()))

    def compose(self, lines: Sequence[str]) -> DictConfig:
        """Return the config for overrides of one value each, with its interpolations unresolved."""
        choices = self._choices_in(lines)
        overrides = [parse_spelt(line) for line in lines if line not in choices]
        config = self._copy_of(choices)
        if checkpoint_keys.names_weights(overrides):
            config = self._at_full_size(config, choices)
        refusals: dict[str, str] = {}
        for override in overrides:
            refusals |= self._undeclared_keys(override, config)
            self._apply(override, config)
        _choose_spellings(config)
        leaves = {leaf.key: leaf.value for leaf in hydra_internals.leaves(config)}
        for key, refusal in refusals.items():
            if not declared_keys.is_referred_to(key, leaves):
                raise BadInput(refusal)
        require_bounded_expansion(self.file_limits, leaves)
        with errors.readable_errors():
            checkpoint_keys.defer_to_weights(config.model, overrides)
        return config

    def point(self, lines: Sequence[str]) -> Composed:
        """Compose as `compose` does, but only once for all points that differ in plain values alone."""
        overrides = [parse_spelt(line) for line in lines]
        values, shape = {}, []
        for override in overrides:
            if self._is_plain_value(override, overrides):
                values[override.key_or_group] = override.value()
                shape.append(override.get_key_element())
            else:
                shape.append(str(override.input_line))
        template = self._templates.get(tuple(shape))
        if template is None:
            template = Template(self.compose(lines), typed_keys=values_by_key(overrides))
            self.interpolations.update(template.interpolations)
            if not all(map(template.has_scalar, values)):
                return Composed(template, {})
            if len(self._templates) >= _TEMPLATES_KEPT:
                self._templates.popitem()
            self._templates[tuple(shape)] = template
        return Composed(template, values)

    def sweep_params(self, lines: Sequence[str]) -> list[str]:
        """Return the overrides that the chosen files list under `hydra.sweeper.params`."""
        choices = self._choices_in(lines)
        if self.directories == [CONF] and "experiment" not in values_by_key(map(parse, choices)):
            return []  # no other shipped file has any, and composing is slow
        return self._composition(choices)[1]

    def print_info(self, topic: str, lines: Sequence[str]) -> None:
        """Have Hydra print one topic of its `--info`, for the config groups that `lines` choose."""
        _, choices = self._load_for_launcher(self._choices_in(lines))
        hydra_internals.print_info(self._loader, topic, self.config_name, choices)

    def _read_file(self, path: Path, name: str) -> tuple[str | None, Any]:
        is_primary = name.removesuffix(".yaml") in (self.config_name, "config")
        return config_files.read(path, name.rpartition("/")[0], self.file_limits, is_primary)

    def _chooses_group(self, override: Override) -> bool:
        return self.is_group(override.key_or_group) and not isinstance(override.value(), dict)

    def _choices_in(self, lines: Sequence[str]) -> tuple[str, ...]:
        return tuple(line for line in lines if self._chooses_group(parse(line)))

    def _is_plain_value(self, override: Override, overrides: list[Override]) -> bool:
        """Return whether an override sets a scalar that steers nothing and that no other one overwrites."""
        key = override.key_or_group
        if self.is_group(key) or key in _KEYS_THAT_STEER or override.is_delete():
            return False
        value = spelling.as_text(override.value())
        if not isinstance(value, str | int | float) or "${" in str(value) or value == "???":
            return False
        parents = [other for other in overrides if key.startswith(f"{other.key_or_group}.")]
        return all(map(self._chooses_group, parents))

    def _composition(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        """Return the config that these choices of config groups give, and its `hydra.sweeper.params`."""
        # Only the groups that `+` appends are merged in the order of the command.
        choices = tuple(sorted(choices, key=lambda line: "" if _may_append(line) else line))
        if choices not in self._composed:
            self._composed[choices] = self._compose_groups(choices)
        return self._composed[choices]

    def _compose_groups(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        config, _ = self._load_for_launcher(choices)
        params = hydra_keys.keep_supported_keys(config)
        declared_keys.fill_empty(config)
        _choose_spellings(config)
        return config, params

    def _copy_of(self, choices: tuple[str, ...]) -> DictConfig:
        return copy.deepcopy(self._composition(choices)[0])

    def _at_full_size(self, config: DictConfig, choices: tuple[str, ...]) -> DictConfig:
        """Swap a mini model for its full-size one, whose defaults suit real weights. The dtype is kept."""
        chosen = str(values_by_key(map(parse, choices)).get("model") or config.model.name)
        full_size = chosen.removesuffix("_mini")
        if full_size == chosen or full_size not in self.options("model"):
            return config
        others = (line for line in choices if parse(line).key_or_group != "model")
        swapped = self._copy_of((*others, f"model={full_size}"))
        swapped.model.dtype = config.model.dtype
        return swapped

    def _undeclared_keys(self, override: Override, config: DictConfig) -> dict[str, str]:
        """Return the keys that an override would add to a schema, each with the message that refuses it."""
        refusals = {}
        for key in values_by_key([override]) or [override.key_or_group]:
            if key.startswith("hydra.launcher") and config.hydra.launcher is None:
                raise BadInput(f"{key}: {_NEEDS_SUBMITIT}")
            unknown = declared_keys.first_undeclared(config, key)
            if unknown:
                refusals[key] = errors.unknown_key(unknown, config, self.groups)
                adds = override.is_add() or override.is_force_add()
                is_item_of_mapping = len(unknown) > len(override.key_or_group)
                if not adds or is_item_of_mapping or key.startswith("hydra."):
                    raise BadInput(refusals[key])
        return refusals

    def _apply(self, override: Override, config: DictConfig) -> None:
        key, value = override.key_or_group, override.value()
        if key in schema.PointNames.FIELDS:
            raise BadInput(f"{key} cannot be set; it can only be read, as ${{{key}}}")
        group = key.partition(".")[0]
        if value in _BUILT_IN_NAMES.get(key, []) and value != config[group].get("name"):
            raise BadInput(f"{override.input_line} would not load the keys of {value}; use {group}={value}")
        parent = OmegaConf.select(config, key.rpartition(".")[0], throw_on_resolution_failure=False)
        if override.is_delete() and declared_keys.types_in(parent):
            raise BadInput(f"{override.input_line}: {key} cannot be removed; leave it out for its default")
        empty_mapping = declared_keys.empty_mapping_above(config, key)
        if empty_mapping:
            OmegaConf.update(config, empty_mapping, {}, merge=False)  # OmegaConf cannot add to a null one
        try:
            hydra_internals.apply_override(override, config)
        except (HydraException, OmegaConfBaseException, ValueError, TypeError) as error:
            if not isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
                raise BadInput(f"{override.input_line}: {errors.cause_of(error)}") from None
            if empty_mapping:
                raise BadInput(f"{key} is not a key yet; +{key} adds it") from None
            hint = f" (+{key} adds it)" if isinstance(parent, DictConfig) else ""
            raise BadInput(errors.unknown_key(key, config, self.groups) + hint) from None
        if None in values_by_key([override]).values():
            declared_keys.fill_empty(config)

    def _load_for_launcher(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        """Load the config with the `launcher` that `hydra/launcher` implies. Also return the choices used."""
        chosen = values_by_key(map(parse, choices))
        try:
            config, used = self._load(choices)
        except BadInput:
            # A file that chooses submitit_slurm may also set keys that only our Slurm launcher has.
            if "launcher" not in chosen:
                with suppress(BadInput):
                    config, used = self._load((*choices, "launcher=slurm"))
                    if hydra_keys.launcher_of(config) == "slurm":
                        return config, used
            raise
        implied = hydra_keys.launcher_of(config)
        if implied in (None, config.launcher.name):
            return config, used
        if "launcher" not in chosen:
            return self._load((*choices, f"launcher={implied}"))
        if "hydra/launcher" in chosen:
            raise BadInput(
                f"hydra/launcher={chosen['hydra/launcher']} means launcher={implied}, "
                f"which contradicts launcher={chosen['launcher']}; keep one"
            )
        return config, used  # the command line overrides a file's launcher

    def _load(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        """Have Hydra merge the files of these choices. Also return the choices as Hydra was given them."""
        self._require_known(map(parse_spelt, choices))
        # `experiment=NAME` and `+experiment=NAME` both work, whether or not the defaults list has the group.
        lines = [line.lstrip("+") if parse(line).key_or_group == "experiment" else line for line in choices]
        try:
            if any(line.startswith("experiment=") for line in lines) and not self._lists_experiment():
                lines = [f"+{line}" if line.startswith("experiment=") else line for line in lines]
            return self._loader.load_configuration(self.config_name, lines, RunMode.RUN), lines
        except RecursionError:
            raise BadInput(f"{' '.join(choices)}: a file includes itself through its `defaults`") from None
        except (HydraException, OmegaConfBaseException, ValueError, KeyError, OSError) as error:
            cause = errors.cause_of(error)
        chosen = values_by_key(map(parse, choices))
        if "BasicLauncherConf" in cause:
            cause = _NEEDS_SUBMITIT
        elif "not in 'Schema'" in cause:
            cause += "; --keys lists the keys, and a value for your program goes under workload.vars"
        elif chosen.keys() >= {"site", "launcher"} and "ConfigKeyError" in cause:
            raise BadInput(
                f"launcher={chosen['launcher']} takes no site={chosen['site']}, whose keys are another "
                f"launcher's: {cause}"
            )
        raise BadInput(f"{' '.join(choices) or self.config_name} does not compose: {cause}")

    def _lists_experiment(self) -> bool:
        defaults = self._loader.compute_defaults_list(self.config_name, [], RunMode.MULTIRUN)
        return "experiment" in defaults.overrides.known_choices

    def _require_known(self, choices: Iterable[Override]) -> None:
        for choice in choices:
            group, name = choice.key_or_group, spelling.as_text(choice.value())
            if choice.is_delete():
                raise BadInput(f"{choice.input_line}: every sweep needs a {group}")
            options = self.options(group)
            is_in_subfolder = isinstance(name, str) and "/" in name  # Hydra reports those that are missing
            if name not in options and not is_in_subfolder:
                hint = errors.suggestion(str(name), options, f"{group}=")
                raise BadInput(f"{group}={name} is not a choice; {hint}")


def resolve(config: DictConfig) -> Config:
    """Return a composed config as plain data, with every interpolation resolved."""
    with errors.readable_errors():
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(resolvers.without_flags_that_are_off(resolved))


def _may_append(choice: str) -> bool:
    return choice.startswith(("+", "experiment="))


def _user_folders(config_dirs: Sequence[str]) -> list[Path]:
    """Return the user's config folders in the order in which they are searched."""
    named = [(f"--config-dir {name}", name) for name in reversed(config_dirs)]
    in_variable = os.environ.get(CONFIG_DIR_VARIABLE, "").split(os.pathsep)
    named += [(f"{CONFIG_DIR_VARIABLE}={name}", name) for name in in_variable if name]
    folders = []
    for source, name in named:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            raise BadInput(f"{source} is not a folder")
        folders.append(folder.resolve())
    return folders


def _choose_spellings(config: DictConfig) -> None:
    """Replace each mark that `spelling` left in the config with the reading that suits its key."""
    for leaf in list(hydra_internals.leaves(config)):
        if spelling.readings(leaf.value):
            text = spelling.as_text(leaf.value)
            try:
                leaf.set(spelling.choose(leaf.key, leaf.value, leaf.takes_text))
            except (OmegaConfBaseException, ValueError) as error:
                raise BadInput(f"{leaf.key}={text}: {errors.cause_of(error)}") from None
