"""A nested config by its dotted keys, and values as overrides spell them."""

import json
import re
from typing import Any

from results import units


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def is_layout(key: str) -> bool:
    return key == "n_gpus" or key.startswith("parallel.")


def as_text(config: dict[str, Any]) -> dict[str, str]:
    """A flat config whose values are text, so that they can be shown and hashed."""
    return {
        key: units.label(value) if isinstance(value, str) else json.dumps(value)
        for key, value in flatten(config).items()
    }


def as_cell(value: Any) -> Any:
    """A config value as a table holds it."""
    return json.dumps(value) if isinstance(value, list) else value


def value_at(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config[part]
    return config


def quoted(path: str) -> str:
    """A path as the value of an override."""
    if re.fullmatch(r"[\w/.+-]+", path, re.ASCII):
        return path
    # Backslashes are plain, except before an interpolation (to OmegaConf) or a quote (to Hydra).
    path = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    return "'" + re.sub(r"(\\*)'", r"\1\1\\'", re.sub(r"(\\+)$", r"\1\1", path)) + "'"
