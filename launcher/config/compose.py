"""Hydra's composition, and its errors in one line each."""

import copy
import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, GrammarParseError, OmegaConfBaseException

from launcher.config import config_files, declared_keys, hydra_internals, schema, spelling
from launcher.config.limits import FileLimits, require_bounded_expansion
from launcher.config.overrides import parse, parse_spelt
from launcher.config.template import Template
from results.keys import flatten
from results.store.records import one_line
from workloads.diffusion.loading import transformer_from
from workloads.registry import SPECS
from workloads.spec import BadInput, Config

CONF = Path(__file__).resolve().parents[2] / "conf"

_TEMPLATES_KEPT = 256
_BUILT_IN = {"workload.name": list(SPECS), "launcher.name": list(schema.LAUNCHERS)}
_SUBMITIT_KEYS = {"launcher.additional_parameters": "give sbatch more options as +launcher.sbatch.NAME=VALUE"}
# `compose` reads their values.
_DECISIVE = ("model.name", "model.checkpoint", transformer_from.KEY, *_BUILT_IN)


@dataclass(frozen=True)
class Composed:
    """One point's config: a template that it shares with others, and its own values."""

    template: Template
    values: Config

    def resolve(self, changes: Config, only: Sequence[str] = ()) -> Config:
        with readable_errors():
            return self.template.resolve(self.values | changes, only)


class Composer:
    """Composes each choice of config groups once, and applies a point's values to a copy of that.

    Hydra works in the same two steps, but repeats the first, which is nearly all of the cost, for each point.
    """

    def __init__(self, config_dirs: Sequence[str] = ()) -> None:
        self.directories = [CONF]
        for name in config_dirs:
            if not Path(name).expanduser().is_dir():
                raise BadInput(f"--config-dir {name} is not a folder")
            self.directories.append(Path(name).expanduser().resolve())

        setbase("1.3")
        setup_globals()
        schema.register()
        started = datetime.now()  # once, so that every point of the sweep sees the same time
        OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
        OmegaConf.register_new_resolver("product", lambda *factors: math.prod(factors), replace=True)

        self.file_limits = FileLimits()
        self.interpolations: set[str] = set()  # those of every point so far
        self._loader = hydra_internals.config_loader(
            self.directories, lambda path, group: config_files.read(path, group, self.file_limits)
        )
        self.directories.reverse()  # now in the order in which they are searched
        self.groups = set(self._loader.list_groups("")) - {"hydra", "schema", "experiment"}
        self._composed: dict[tuple[str, ...], tuple[DictConfig, list[str]]] = {}
        self._templates: dict[tuple[str, ...], Template] = {}

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group, ObjectType.CONFIG) if group in self.groups else []

    def compose(self, lines: Sequence[str]) -> DictConfig:
        """The config for overrides of one value each, with its interpolations unresolved."""
        choices = tuple(line for line in lines if self._chooses_group(parse(line)))
        values = [parse_spelt(line) for line in lines if line not in choices]
        config = self._copy_of(choices)
        typed = _typed(values)
        if any(typed.get(key) is not None for key in ("model.checkpoint", transformer_from.KEY)):
            config = self._at_full_size(config, choices)
        undeclared: dict[str, str] = {}
        for override in values:
            undeclared |= self._undeclared(override, config)
            self._apply(override, config)
        _choose_spellings(config)
        leaves = {leaf.key: leaf.value for leaf in hydra_internals.leaves(config)}
        for key, refusal in undeclared.items():
            if not declared_keys.is_referred_to(key, leaves):
                raise BadInput(refusal)
        require_bounded_expansion(self.file_limits, leaves)
        with readable_errors():
            if config.model.checkpoint is not None:
                _defer_to_checkpoint(config.model, values)
            elif config.model.transformer_from is not None:
                _defer_to_transformer(config.model.transformer_from, typed)
        return config

    def point(self, lines: Sequence[str]) -> Composed:
        """As `compose`, but points that differ only in plain values are composed once between them."""
        overrides = [parse_spelt(line) for line in lines]
        values = {one.key_or_group: one.value() for one in overrides if self._is_plain(one, overrides)}
        shape = tuple(
            one.get_key_element() if one.key_or_group in values else str(one.input_line) for one in overrides
        )
        if not (template := self._templates.get(shape)):
            template = Template(self.compose(lines))
            self.interpolations.update(template.interpolations)
            if not all(map(template.takes, values)):
                return Composed(template, {})
            if len(self._templates) >= _TEMPLATES_KEPT:
                self._templates.popitem()
            self._templates[shape] = template
        return Composed(template, values)

    def sweep_params(self, choices: Sequence[str]) -> list[str]:
        """The overrides that these choices of config groups list under `hydra.sweeper.params`."""
        return self._composition(tuple(line for line in choices if self._chooses_group(parse(line))))[1]

    def _is_plain(self, override: Override, others: list[Override]) -> bool:
        """Whether its value decides nothing else in `compose`, and no other override writes over it."""
        key, value = override.key_or_group, spelling.as_text(override.value())
        if not isinstance(value, str | int | float) or "${" in str(value) or value == "???":
            return False
        if override.is_delete() or key in self.groups or key in _DECISIVE:
            return False
        return not any(key.startswith(f"{o.key_or_group}.") and not self._chooses_group(o) for o in others)

    def _composition(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        if choices not in self._composed:
            self._composed[choices] = self._compose_groups(choices)
        return self._composed[choices]

    def _copy_of(self, choices: tuple[str, ...]) -> DictConfig:
        return copy.deepcopy(self._composition(choices)[0])

    def _at_full_size(self, config: DictConfig, choices: tuple[str, ...]) -> DictConfig:
        """A checkpoint is no mini model, so it gets the full one's name and defaults, except the dtype."""
        chosen = str(_typed(map(parse, choices)).get("model") or config.model.name)
        full = chosen.removesuffix("_mini")
        if full == chosen or full not in self.options("model"):
            return config
        others = (line for line in choices if parse(line).key_or_group != "model")
        at_full_size = self._copy_of((*others, f"model={full}"))
        at_full_size.model.dtype = config.model.dtype
        return at_full_size

    def _undeclared(self, override: Override, config: DictConfig) -> dict[str, str]:
        """The keys that an override would add to a schema, each with the message that refuses it."""
        refusals = {}
        for key in _typed([override]) or [override.key_or_group]:
            if unknown := declared_keys.first_undeclared(config, key):
                refusals[key] = self._unknown_key(unknown, config)
                adds = override.is_add() or override.is_force_add()
                if not adds or len(unknown) > len(override.key_or_group):  # a mapping's items are never added
                    raise BadInput(refusals[key])
        return refusals

    def _apply(self, override: Override, config: DictConfig) -> None:
        key = override.key_or_group
        if key in schema.PointNames.FIELDS:
            raise BadInput(f"{key} cannot be set: it is there to be read, as ${{{key}}}")
        group, name = key.partition(".")[0], override.value()
        if name in _BUILT_IN.get(key, []) and name != config[group].get("name"):
            raise BadInput(f"{override.input_line} brings none of its keys; use {group}={name}")
        parent = OmegaConf.select(config, key.rpartition(".")[0], throw_on_resolution_failure=False)
        if override.is_delete() and declared_keys.types_in(parent):
            raise BadInput(f"{override.input_line}: {key} cannot be removed; leave it out for its default")
        if empty := declared_keys.empty_mapping_above(config, key):
            OmegaConf.update(config, empty, {}, merge=False)  # OmegaConf cannot add to a null one
        try:
            hydra_internals.apply_override(override, config)
        except (HydraException, OmegaConfBaseException, ValueError, TypeError) as error:
            if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
                if empty:
                    raise BadInput(f"{key} is not a key yet; +{key} adds it") from None
                can_add = isinstance(parent, DictConfig)
                raise BadInput(self._unknown_key(key, config) + f" (+{key} adds it)" * can_add) from None
            raise BadInput(f"{override.input_line}: {_cause(error)}") from None
        if None in _typed([override]).values():
            declared_keys.fill_empty(config)

    def _chooses_group(self, override: Override) -> bool:
        return override.key_or_group in self.groups and not isinstance(override.value(), dict)

    def _compose_groups(self, choices: tuple[str, ...]) -> tuple[DictConfig, list[str]]:
        for override in map(parse_spelt, choices):
            group, name = override.key_or_group, spelling.as_text(override.value())
            if override.is_delete():
                raise BadInput(f"{override.input_line}: every sweep needs a {group}")
            if name not in (options := self.options(group)):
                raise BadInput(f"{group}={name} is not a choice; {_suggest(str(name), options, f'{group}=')}")
        try:
            config = self._loader.load_configuration("config", list(choices), RunMode.RUN)
        except RecursionError:
            raise BadInput(f"{' '.join(choices)}: a file includes itself through its `defaults`") from None
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            chosen = _typed(map(parse, choices))
            if chosen.keys() >= {"site", "launcher"} and "ConfigKeyError" in str(error):
                raise BadInput(
                    f"launcher={chosen['launcher']} takes no site={chosen['site']}, whose keys are another "
                    f"launcher's: {_cause(error)}"
                ) from None
            raise BadInput(f"{' '.join(choices) or 'config'} does not compose: {_cause(error)}") from None
        sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)
        with open_dict(config):
            del config["hydra"]
        declared_keys.fill_empty(config)
        _choose_spellings(config)
        return config, [f"{key}={values}" for key, values in (sweeper["params"] or {}).items()]

    def _unknown_key(self, key: str, config: DictConfig) -> str:
        if key in (*self.groups, "experiment"):
            return f"{key} has no keys of its own; choose one with {key}=NAME"
        if key in _SUBMITIT_KEYS:
            return f"{key} is not a key; {_SUBMITIT_KEYS[key]}"
        keys = sorted({*flatten(OmegaConf.to_container(config)), *self.groups, "experiment"})
        if nested := [known for known in keys if known.endswith(f".{key}")]:
            return f"{key} is not a key; did you mean {nested[-1]}?"  # `workload.` sorts last
        siblings = [known for known in keys if known.rpartition(".")[0] == key.rpartition(".")[0]]
        close_by = siblings or difflib.get_close_matches(key, keys, 3) or sorted(self.groups)
        return f"{key} is not a key; {_suggest(key, close_by)}"


def _choose_spellings(config: DictConfig) -> None:
    for leaf in list(hydra_internals.leaves(config)):
        if both := spelling.readings(leaf.value):
            try:
                leaf.set(spelling.choose(leaf.key, leaf.value, leaf.takes_text))
            except (OmegaConfBaseException, ValueError) as error:
                raise BadInput(f"{leaf.key}={both[0]}: {_cause(error)}") from None


def _typed(overrides: Iterable[Override]) -> dict[str, Any]:
    return flatten({override.key_or_group: override.value() for override in overrides})


def _defer_to_checkpoint(model: DictConfig, overrides: list[Override]) -> None:
    """Leave in `model.scheduler` only what was typed, which will go over the checkpoint's own config."""
    kept = set()
    for override in overrides:
        for key in _typed([override]):
            if f"{key}.".startswith(("model.transformer.", "model.vae.", "model.pipeline.")):
                raise BadInput(f"{key} cannot be changed with model.checkpoint, whose weights fix it")
            if f"{key}.".startswith("model.scheduler."):
                if override.is_delete():
                    raise BadInput(f"{key} cannot be removed from a checkpoint's config; give it a value")
                kept.add(key.removeprefix("model.scheduler."))
    scheduler: Any = OmegaConf.to_container(model.scheduler)
    model.scheduler = {key: value for key, value in scheduler.items() if key in kept}


def _defer_to_transformer(source: str, typed: Iterable[str]) -> None:
    """A folder brings its own config. A single file has none, so `model.transformer` may describe it."""
    for key in typed:
        if f"{key}.".startswith("model.transformer.") and not transformer_from.is_single_file(source):
            raise BadInput(f"{key} cannot be changed with {transformer_from.KEY}, whose config fixes it")


def resolve(config: DictConfig) -> Config:
    with readable_errors():
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return resolved


@contextmanager
def readable_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key}: {_cause(error)}") from None


def _suggest(word: str, known: Sequence[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word.lower(), known, 1, cutoff=0.75)
    return f"did you mean {prefix}{close[0]}?" if close else f"there are: {', '.join(known)}"


def _cause(error: BaseException) -> str:
    """The innermost useful message of an error.

    Hydra wraps an error in others that say less, and OmegaConf adds lines of its internals.
    """
    while not str(error) or str(error).startswith("Error merging override"):
        if (inner := error.__cause__ or error.__context__) is None:
            break
        error = inner
    message = one_line(str(error).split("\n    full_key")[0].split("\nConfig search path")[0])
    if isinstance(error, GrammarParseError) or "Interpolation key" in message:
        return f"{message}; ${{...}} is an interpolation, and \\${{ is the plain text"
    return message
