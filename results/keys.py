"""A nested config by its dotted keys."""

import json
from typing import Any

from results import units


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def as_text(config: dict[str, Any]) -> dict[str, str]:
    """Flat, with values that can be shown and hashed."""
    return {
        key: units.label(value) if isinstance(value, str) else json.dumps(value)
        for key, value in flatten(config).items()
    }
