"""This module holds every use of a private part of Hydra or OmegaConf, so an upgrade has one file to fix.

Hydra's public `compose` would load and merge every file again for each point, and takes no YAML loader.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser import overrides_parser
from hydra.core.override_parser.overrides_visitor import HydraOverrideVisitor
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, DictConfig, OmegaConf, StringNode, UnionNode, ValueNode, grammar_parser
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

_SCHEME = "shardsweep"
_parse_interpolation = lru_cache(1024)(grammar_parser.parse)

# A Reader takes a file's path and its name in Hydra, such as `model/flux`. It returns its package and data.
Reader = Callable[[Path, str], tuple[str | None, Any]]


def omegaconf_yaml_resolvers() -> Any:
    """Return OmegaConf's rules for the type of a YAML scalar: 1e-3 is a number, and a date is text."""
    return get_yaml_loader().yaml_implicit_resolvers


class _Source(FileConfigSource):
    """A _Source is a folder of configs whose files our Reader loads. It also finds `.yml` files."""

    read: Reader

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        names = [filename] if filename.endswith((".yaml", ".yml")) else []
        names += [f"{filename}.yaml", f"{filename}.yml"]
        return next((name for name in names if Path(self.path, name).is_file()), names[0])

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        package, data = self.read(file, config_path)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(data), {"package": package})


def config_loader(directories: Sequence[Path], read: Reader) -> ConfigLoader:
    """Return Hydra's loader for these folders. A later folder takes precedence over an earlier one."""
    JobRuntime().set("name", "shardsweep")  # the default of `hydra.job.name`
    Plugins.instance().register(_Source)
    first, *others = (f"{_SCHEME}://{directory}" for directory in directories)
    search_path = create_config_search_path(first)
    for entry in others:
        search_path.prepend("command-line", entry, anchor=None)
    loader = ConfigLoaderImpl(search_path)
    for source in loader.get_sources():
        if isinstance(source, _Source):
            # Hydra deep-copies its sources in each call, and would copy a method's object with them.
            source.read = lambda path, name: read(path, name)
    return loader


def print_info(loader: ConfigLoader, topic: str, config_name: str, overrides: list[str]) -> None:
    """Print what Hydra's `--info TOPIC` prints, and then undo the changes that it makes to logging."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        Hydra("shardsweep", loader).show_info(topic, config_name, overrides)
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)


def apply_override(override: Override, config: DictConfig) -> None:
    ConfigLoaderImpl._apply_overrides_to_config([override], config)


def respelt(override: Override, spell: Callable[[str, Any], Any]) -> Override:
    """Return the override with `spell(text, value)` in place of each bare number or boolean."""

    class Visitor(HydraOverrideVisitor):
        def visitPrimitive(self, ctx: Any) -> Any:
            value = super().visitPrimitive(ctx)
            return spell(ctx.getText().strip(), value) if isinstance(value, int | float) else value

        def visitFunction(self, ctx: Any) -> Any:
            if ctx.getChild(0).getText() == "choice":
                return super().visitFunction(ctx)
            # range() and the like need numbers.
            return HydraOverrideVisitor(self.functions).visitFunction(ctx)

    grammar: Any = overrides_parser
    tokens = grammar.CommonTokenStream(grammar.OverrideLexer(grammar.InputStream(override.input_line)))
    parsed = Visitor(grammar.create_functions()).visit(grammar.OverrideParser(tokens).override())
    return replace(override, _value=parsed._value)


class Leaf:
    """A Leaf is one value in a config. It reads and writes its node directly, which is fast."""

    def __init__(self, path: tuple[Any, ...], node: Any) -> None:
        self.path = path
        self.key = ".".join(map(str, path))
        self._node = node
        self.is_scalar = isinstance(node, ValueNode)
        self.takes_text = isinstance(node, StringNode | UnionNode)  # only a script's arguments are a union

    @property
    def value(self) -> Any:
        value = self._node._value()
        return value._value() if isinstance(value, ValueNode) else value

    @property
    def is_unresolved(self) -> bool:
        return bool(self._node._is_interpolation() or self._node._is_missing())

    def set(self, value: Any) -> None:
        try:
            self._node._set_value(value)
        except OmegaConfBaseException as error:
            self._node._get_parent_container()._format_and_raise(self.path[-1], value, error)

    def resolve(self) -> Any:
        if not self.is_unresolved:
            return self.value
        parent, name = self._node._get_parent_container(), self.path[-1]
        node = parent._resolve_interpolation_from_parse_tree(
            parent, self._node, name, _parse_interpolation(self.value), False, None
        )
        value = parent[name] if node is None or self._node._is_missing() else node  # `[]` raises the error
        if isinstance(value, Container):
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        return Leaf(self.path, value).value if isinstance(value, ValueNode | UnionNode) else value


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    """Yield every value under a node of a config."""
    content = node._value()
    if isinstance(node, Container) and isinstance(content, dict | list):
        children = content.items() if isinstance(content, dict) else enumerate(content)
        for name, child in children:
            yield from leaves(child, (*path, name))
    else:
        yield Leaf(path, node)
