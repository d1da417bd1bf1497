"""Reads config and experiment files so that an unquoted `30:00` stays text, as it does in YAML 1.2.

PyYAML would make it 1800, which nothing could then tell from minutes. The rule lives in loaders of our own,
so other users of PyYAML, OmegaConf and Hydra in this process do not see it.
"""

from pathlib import Path
from typing import Any

import yaml

from launcher.config.hydra_internals import omegaconf_yaml_loader


class Loader(yaml.SafeLoader):
    """PyYAML's safe loader, without whole numbers in base 60."""


class _ConfigLoader(omegaconf_yaml_loader()):  # type: ignore[misc]
    """The same for OmegaConf's, which reads 1e-3 as a number and refuses a key that is given twice."""


def _int_or_time(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)


for _loader in (Loader, _ConfigLoader):
    _loader.add_constructor("tag:yaml.org,2002:int", _int_or_time)  # this gives the subclass its own table


def read_config(file: Path) -> tuple[str, Any]:
    """A config file's text and contents."""
    with file.open(encoding="utf-8") as stream:  # as a stream, so that PyYAML's errors name the file
        text = stream.read()
        stream.seek(0)
        data = yaml.load(stream, _ConfigLoader)
    if not isinstance(data, dict | list | None):
        raise ValueError(f"{file} must hold KEY: VALUE lines")
    return text, {} if data is None else data
