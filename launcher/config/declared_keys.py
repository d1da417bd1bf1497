"""Reads a composed config against its schemas, which Hydra lets `+` get around."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

# The start of the key that an interpolation names. Another interpolation may give the rest.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.\[\]-]+)\s*(?=[,}$])")


def types_in(section: Any) -> dict[str, Any] | None:
    """The type of each key of a section, or None if it takes any key."""
    schema = OmegaConf.get_type(section) if isinstance(section, DictConfig) else None
    return {field.name: field.type for field in fields(schema)} if is_dataclass(schema) else None


def first_undeclared(config: DictConfig, key: str) -> str | None:
    """The key up to its first part that a schema lacks, as `launcher.foo` of `launcher.foo.bar`."""
    section, parts = config, key.split(".")
    for depth, part in enumerate(parts, 1):
        if (types := types_in(section)) is None:
            return None
        if part not in types:
            return ".".join(parts[:depth])
        section = OmegaConf.select(section, part, throw_on_resolution_failure=False)
    return None


def empty_mapping_above(config: DictConfig, key: str) -> str | None:
    """The part of a key that takes any names of the user's and has none yet, as `workload.vars` at first."""
    section, parts = config, key.split(".")
    for depth, part in enumerate(parts[:-1], 1):
        if (types := types_in(section)) is None:
            return None
        section = OmegaConf.select(section, part, throw_on_resolution_failure=False)
        if section == {} or (section is None and types.get(part) in (Any, dict[str, Any] | None)):
            return ".".join(parts[:depth])
    return None


def is_referred_to(key: str, values: Mapping[str, Any]) -> bool:
    """Whether one of a config's values interpolates `key`, a part of it, or a section that holds it."""
    wanted = key.split(".")
    for source, value in values.items():
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target = [*(source.split(".")[: -len(dots)] if dots else []), *re.findall(r"[\w-]+", name)]
            if all(ours == theirs for ours, theirs in zip(wanted, target, strict=False)):
                return True
    return False


def fill_empty(section: DictConfig) -> None:
    """Make each null list or mapping an empty one. YAML reads `setup:` with nothing under it as null."""
    schema: Any = OmegaConf.get_type(section)
    for field in fields(schema):
        if field.name not in section.keys() or OmegaConf.is_interpolation(section, field.name):  # noqa: SIM118
            continue
        if (value := OmegaConf.select(section, field.name)) is None and field.default_factory is not MISSING:
            section[field.name] = field.default_factory()
        elif types_in(value) is not None:
            fill_empty(value)
