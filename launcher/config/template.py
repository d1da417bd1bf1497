"""This module quickly resolves many configs that differ only in plain values."""

import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config import resolvers, spelling
from launcher.config.hydra_internals import Leaf, leaves
from workloads import placeholders
from workloads.spec import Config

_IMPURE_RESOLVER = re.compile(r"\$\{(?!mul:|div:)[^{}]*:")  # it may read more than its arguments


class Template:
    """A Template holds a composed config as plain data, and resolves only its interpolations for a point.

    `typed_keys` are the keys that overrides have set, as opposed to files.
    """

    def __init__(self, config: DictConfig, typed_keys: Iterable[str] = ()) -> None:
        self.typed_keys = frozenset(typed_keys)
        self._plain = pickle.dumps(OmegaConf.to_container(config))  # loading it is the quickest deep copy
        self._leaves = {leaf.key: leaf for leaf in leaves(config)}
        # Only one of Hydra's two folders is used, and the other may refer to keys that do not exist here.
        needed = [leaf for leaf in leaves(config) if leaf.key not in ("hydra.run.dir", "hydra.sweep.dir")]
        self._unresolved = [leaf for leaf in needed if leaf.is_unresolved]
        self._converted_values: dict[tuple[str, str], Any] = {}
        self._has_flags = any("flag:" in text for text in self.interpolations)
        elsewhere = [leaf for leaf in self._unresolved if leaf.key not in ("point", "point_dir")]
        # Planning looks for misplaced `${point}` placeholders only if there may be one.
        self.may_name_point = any(
            "point" in str(leaf.value) or placeholders.PREFIX in str(leaf.value) for leaf in elsewhere
        )
        # A section that refers only to itself resolves the same for every point that does not change it.
        self._self_contained: Config = {}
        for name in {leaf.path[0] for leaf in self._unresolved}:
            section = {name: pickle.loads(self._plain)[name]}
            if not _IMPURE_RESOLVER.search(str(section)):
                with suppress(OmegaConfBaseException):
                    alone: Any = OmegaConf.create(section)
                    resolved: Any = OmegaConf.to_container(alone, resolve=True, throw_on_missing=True)
                    self._self_contained |= resolved

    @property
    def interpolations(self) -> list[str]:
        return [str(leaf.value) for leaf in self._unresolved]

    def interpolations_in(self, *sections: str) -> list[str]:
        return [str(leaf.value) for leaf in self._unresolved if leaf.path[0] in sections]

    def has_scalar(self, key: str) -> bool:
        return key in self._leaves and self._leaves[key].is_scalar

    def resolve(self, values: Mapping[str, Any], only: Sequence[str] = ()) -> Config:
        """Return the resolved config with these values in it. `only` limits it to some top-level keys."""
        config: Config = pickle.loads(self._plain)
        config = {key: config[key] for key in only} if only else config
        changed = [(self._leaves[key], self._converted(key, value)) for key, value in values.items()]
        unchanged = self._self_contained.keys() - {leaf.path[0] for leaf, _ in changed}
        for leaf, value in changed:
            _put(config, leaf, value)
        pending = []
        for leaf in self._unresolved:
            if leaf.path[0] in unchanged:
                _put(config, leaf, deepcopy(reduce(getitem, leaf.path, self._self_contained)))
            elif leaf.path[0] in config:
                pending.append(leaf)
        if pending:
            with _temporarily_set(changed):
                for leaf in pending:
                    _put(config, leaf, leaf.resolve())
        if self._has_flags:
            config = resolvers.without_flags_that_are_off(config)
        return config

    def _converted(self, key: str, value: Any) -> Any:
        """Return a value converted to its key's type. OmegaConf raises an error if it cannot be."""
        cache_key = key, repr(value)
        if cache_key not in self._converted_values:
            leaf = self._leaves[key]
            with _temporarily_set([(leaf, spelling.choose(key, value, leaf.takes_text))]):
                self._converted_values[cache_key] = leaf.value
        return self._converted_values[cache_key]


def _put(config: Config, leaf: Leaf, value: Any) -> None:
    if leaf.path[0] in config:
        reduce(getitem, leaf.path[:-1], config)[leaf.path[-1]] = value


@contextmanager
def _temporarily_set(changes: list[tuple[Leaf, Any]]) -> Iterator[None]:
    before = [(leaf, leaf.value) for leaf, _ in changes]
    try:
        for leaf, value in changes:
            leaf.set(value)
        yield
    finally:
        for leaf, value in before:
            leaf.set(value)
