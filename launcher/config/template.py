"""Resolves many configs that differ only in plain values, without copying or walking OmegaConf's tree."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config import spelling
from launcher.config.hydra_internals import Leaf, leaves
from workloads.spec import Config

_FOREIGN_RESOLVER = re.compile(r"\$\{(?!product:)[^{}]*:")  # it may read anything


class Template:
    """A composed config as plain data, and the few leaves that OmegaConf must work out for each point."""

    def __init__(self, config: DictConfig) -> None:
        self._plain = pickle.dumps(OmegaConf.to_container(config))  # loading it is the quickest deep copy
        self._leaves = {leaf.key: leaf for leaf in leaves(config)}
        self._unresolved = [leaf for leaf in leaves(config) if leaf.is_unresolved]
        self._checked: dict[tuple[str, str], Any] = {}
        # A section that refers only to itself resolves the same for every point that leaves it alone.
        self._closed: Config = {}
        for name in {leaf.path[0] for leaf in self._unresolved}:
            section = {name: pickle.loads(self._plain)[name]}
            if not _FOREIGN_RESOLVER.search(str(section)):
                with suppress(OmegaConfBaseException):
                    alone: Any = OmegaConf.create(section)
                    resolved: Any = OmegaConf.to_container(alone, resolve=True, throw_on_missing=True)
                    self._closed |= resolved

    @property
    def interpolations(self) -> list[str]:
        return [str(leaf.value) for leaf in self._unresolved]

    def interpolations_in(self, *sections: str) -> list[str]:
        return [str(leaf.value) for leaf in self._unresolved if leaf.path[0] in sections]

    def takes(self, key: str) -> bool:
        return key in self._leaves and self._leaves[key].is_scalar

    def resolve(self, values: Mapping[str, Any], only: Sequence[str] = ()) -> Config:
        """The config with these values in it. `only` limits it to some top-level keys."""
        config: Config = pickle.loads(self._plain)
        config = {key: config[key] for key in only} if only else config
        changed = [(self._leaves[key], self._check(key, value)) for key, value in values.items()]
        closed = self._closed.keys() - {leaf.path[0] for leaf, _ in changed}
        for leaf, value in changed:
            _put(config, leaf, value)
        pending = []
        for leaf in self._unresolved:
            if leaf.path[0] in closed:
                _put(config, leaf, deepcopy(reduce(getitem, leaf.path, self._closed)))
            elif leaf.path[0] in config:
                pending.append(leaf)
        if pending:
            with _holding(changed):
                for leaf in pending:
                    _put(config, leaf, leaf.resolve())
        return config

    def _check(self, key: str, value: Any) -> Any:
        """The value as the key's type converts it."""
        if (asked := (key, repr(value))) not in self._checked:
            leaf = self._leaves[key]
            with _holding([(leaf, spelling.choose(key, value, leaf.takes_text))]):
                self._checked[asked] = leaf.value
        return self._checked[asked]


def _put(config: Config, leaf: Leaf, value: Any) -> None:
    if leaf.path[0] in config:
        reduce(getitem, leaf.path[:-1], config)[leaf.path[-1]] = value


@contextmanager
def _holding(changes: list[tuple[Leaf, Any]]) -> Iterator[None]:
    before = [(leaf, leaf.value) for leaf, _ in changes]
    try:
        for leaf, value in changes:
            leaf.set(value)
        yield
    finally:
        for leaf, value in before:
            leaf.set(value)
