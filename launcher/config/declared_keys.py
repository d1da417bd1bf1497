"""This module checks a composed config against its schemas, which Hydra's `+` would otherwise bypass."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

# This matches the start of the key that an interpolation names. A nested interpolation may give the rest.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.\[\]-]+)\s*(?=[,}$])")


def types_in(section: Any) -> dict[str, Any] | None:
    """Return the type of each key of a section, or None if the section takes any key."""
    schema = OmegaConf.get_type(section) if isinstance(section, DictConfig) else None
    return {field.name: field.type for field in fields(schema)} if is_dataclass(schema) else None


def first_undeclared(config: DictConfig, key: str) -> str | None:
    """Return the key up to its first undeclared part, such as `launcher.foo` for `launcher.foo.bar`."""
    section, parts = config, key.split(".")
    for depth, part in enumerate(parts, 1):
        types = types_in(section)
        if types is None:
            return None
        if part not in types:
            return ".".join(parts[:depth])
        section = OmegaConf.select(section, part, throw_on_resolution_failure=False)
    return None


def empty_mapping_above(config: DictConfig, key: str) -> str | None:
    """Return the mapping that `key` would be added to, such as `workload.vars`, if it is still empty."""
    section, parts = config, key.split(".")
    for depth, part in enumerate(parts[:-1], 1):
        types = types_in(section)
        if types is None:
            return None
        section = OmegaConf.select(section, part, throw_on_resolution_failure=False)
        if section == {} or (section is None and types.get(part) in (Any, dict[str, Any] | None)):
            return ".".join(parts[:depth])
    return None


def is_referred_to(key: str, values: Mapping[str, Any]) -> bool:
    """Return whether any of a config's values interpolates `key`, a part of it, or a section above it."""
    wanted = key.split(".")
    for source, value in values.items():
        if not isinstance(value, str):
            continue
        for dots, name in _REFERENCE.findall(value):
            start = source.split(".")[: -len(dots)] if dots else []
            target = [*start, *re.findall(r"[\w-]+", name)]
            shared = min(len(wanted), len(target))
            if wanted[:shared] == target[:shared]:
                return True
    return False


def fill_empty(section: DictConfig) -> None:
    """Make each null list or mapping an empty one. YAML reads `setup:` with nothing under it as null."""
    schema: Any = OmegaConf.get_type(section)
    for field in fields(schema):
        if field.name not in section.keys() or OmegaConf.is_interpolation(section, field.name):  # noqa: SIM118
            continue
        value = OmegaConf.select(section, field.name)
        if value is None and field.default_factory is not MISSING:
            section[field.name] = field.default_factory()
        elif types_in(value) is not None:
            fill_empty(value)
