"""Reads config and experiment files so that an unquoted `30:00` stays text, as it does in YAML 1.2.

PyYAML would make it 1800, which nothing could then tell from minutes. The rule lives in loaders of our own,
so other users of PyYAML, OmegaConf and Hydra in this process do not see it.
"""

from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

_SCHEME = "shardsweep"


class Loader(yaml.SafeLoader):
    """PyYAML's safe loader, without whole numbers in base 60."""


class _ConfigLoader(get_yaml_loader()):  # type: ignore[misc]
    """The same for OmegaConf's, which reads 1e-3 as a number and refuses a key that is given twice."""


def _int_or_time(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)


for _loader in (Loader, _ConfigLoader):
    _loader.add_constructor("tag:yaml.org,2002:int", _int_or_time)  # this gives the subclass its own table


class _ConfigFolder(FileConfigSource):
    """Hydra's source for a folder of YAML files, with our loader. Hydra's own takes none."""

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        with file.open(encoding="utf-8") as stream:  # as a stream, so that PyYAML's errors name the file
            header = self._get_header_dict(stream.read())
            stream.seek(0)
            data = yaml.load(stream, _ConfigLoader)
        if not isinstance(data, dict | list | None):
            raise ValueError(f"{file} must hold KEY: VALUE lines")
        config = OmegaConf.create({} if data is None else data)
        return ConfigResult(self.provider, self.full_path(), config, header)


def search_path_entry(directory: Path) -> str:
    """What to put in Hydra's search path for it to read this folder with our loader."""
    Plugins.instance().register(_ConfigFolder)
    return f"{_SCHEME}://{directory}"
