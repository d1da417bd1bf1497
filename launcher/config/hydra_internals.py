"""Every use of a private part of Hydra or OmegaConf, so that an upgrade has one file to fix.

Hydra's public `compose` would load and merge every file again for each point, and takes no YAML loader.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader

_SCHEME = "shardsweep"

# From a config file's path to its text, in which Hydra looks for `# @package`, and its contents.
Reader = Callable[[Path], tuple[str, Any]]


def omegaconf_yaml_loader() -> Any:
    """A new subclass of PyYAML's loader, which reads 1e-3 as a number and refuses a key given twice."""
    return get_yaml_loader()


def config_loader(directories: Sequence[Path], read: Reader) -> ConfigLoader:
    """Hydra's loader over these folders, of which a later one wins. `read` reads their files."""

    class Source(FileConfigSource):
        @staticmethod
        def scheme() -> str:
            return _SCHEME

        def load_config(self, config_path: str) -> ConfigResult:
            text, data = read(Path(self.path, self._normalize_file_name(config_path)))
            header = self._get_header_dict(text)
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(data), header)

    Plugins.instance().register(Source)
    first, *others = (f"{_SCHEME}://{directory}" for directory in directories)
    search_path = create_config_search_path(first)
    for entry in others:
        search_path.prepend("command-line", entry, anchor=None)
    return ConfigLoaderImpl(search_path)


def apply_override(override: Override, config: DictConfig) -> None:
    ConfigLoaderImpl._apply_overrides_to_config([override], config)
