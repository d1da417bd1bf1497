"""Resolves many configs that differ only in plain values, without copying or walking OmegaConf's tree."""

import pickle
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf

from launcher.config import spelling
from launcher.config.hydra_internals import leaves
from workloads.spec import Config


class Template:
    """A composed config as plain data, and the few leaves that OmegaConf must work out for each point."""

    def __init__(self, config: DictConfig) -> None:
        self._plain = pickle.dumps(OmegaConf.to_container(config))  # loading it is the quickest deep copy
        self._leaves = {leaf.key: leaf for leaf in leaves(config)}
        self._unresolved = [leaf for leaf in leaves(config) if leaf.is_unresolved]

    @property
    def interpolations(self) -> list[str]:
        return [str(leaf.value) for leaf in self._unresolved]

    def takes(self, key: str) -> bool:
        return key in self._leaves and self._leaves[key].is_scalar

    def resolve(self, values: Mapping[str, Any], only: Sequence[str] = ()) -> Config:
        """The config with these values in it. `only` limits it to some top-level keys."""
        config: Config = pickle.loads(self._plain)
        config = {key: config[key] for key in only} if only else config
        changed = [self._leaves[key] for key in values]
        before = [leaf.value for leaf in changed]
        try:
            for leaf, value in zip(changed, values.values(), strict=True):
                leaf.set(spelling.choose(leaf.key, value, leaf.takes_text))
            for leaf in (*changed, *self._unresolved):
                if leaf.path[0] in config:
                    reduce(getitem, leaf.path[:-1], config)[leaf.path[-1]] = leaf.resolve()
        finally:
            for leaf, value in zip(changed, before, strict=True):
                leaf.set(value)
        return config
