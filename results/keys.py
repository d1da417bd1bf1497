"""This module converts between nested configs, dotted keys, and the KEY=VALUE text of overrides."""

import json
import re
from collections.abc import Iterable
from typing import Any

from results import units
from results.columns import Row


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Return a nested config as one dict whose keys are dotted paths."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def value_at(config: Any, key: str) -> Any:
    """Return the value of a dotted key in a nested config."""
    for part in key.split("."):
        config = config[part]
    return config


def is_layout(key: str) -> bool:
    """Return whether a dotted key says how a point is split over its ranks."""
    return key == "n_gpus" or key.startswith("parallel.")


def as_text(config: dict[str, Any]) -> dict[str, str]:
    """Return a flat config whose values are text, so that they can be shown and hashed."""
    return {
        key: units.label(value) if isinstance(value, str) else json.dumps(value)
        for key, value in flatten(config).items()
    }


def as_cell(value: Any) -> Any:
    """Return a config value as a table holds it. A list becomes JSON text."""
    return json.dumps(value) if isinstance(value, list) else value


def cells_of(row: Row, keys: Iterable[str]) -> Row:
    """Return a row's cells in these columns, with None for any that it lacks."""
    return {key: row.get(key) for key in keys}


def assignments(cells: Row) -> str:
    """Return the cells that are not empty as KEY=VALUE, separated by spaces."""
    return " ".join(f"{key}={units.label(value)}" for key, value in cells.items() if value is not None)


def quoted(path: str) -> str:
    """Return a path quoted so that Hydra reads it unchanged as the value of an override."""
    if re.fullmatch(r"[\w/.+-]+", path, re.ASCII):
        return path
    # A backslash needs doubling only before an interpolation (for OmegaConf) or a quote (for Hydra).
    path = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    path = re.sub(r"(\\+)$", r"\1\1", path)
    path = re.sub(r"(\\*)'", r"\1\1\\'", path)
    return f"'{path}'"
