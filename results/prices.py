"""This module reads the prices of a GPU-hour, as `--price` and `launcher.price` give them."""

import math
import re
from collections.abc import Mapping

from results import units
from results.errors import ShardsweepError

Prices = Mapping[str, float]  # by a part of a device's name. The empty name prices every other device


def read_prices(given: str | float | Prices | None) -> dict[str, float]:
    """Parse `2.5`, `h100=2.5,a100=1.2` or a mapping. Raise `ShardsweepError` for anything else."""
    if given is None:
        return {}
    text = (
        ",".join(f"{name}={price}" for name, price in given.items()) if isinstance(given, Mapping) else given
    )
    prices = {}
    for item in str(text).split(","):
        device, _, figure = item.rpartition("=")
        name, price = _words(device), units.parse(figure, {"": 1})
        if not 0 < price < math.inf or name in prices:
            raise ShardsweepError(
                f"the price {text!r} must be a positive number such as 2.5, "
                "or one for each device, as in h100=2.5,a100=1.2"
            )
        prices[name] = price
    return prices


def price_of(device: str, prices: Prices) -> float | None:
    """Return the price under the longest name that occurs in the device's name, as whole words."""
    matching = [name for name in prices if not name or f" {name} " in f" {_words(device)} "]
    return prices[max(matching, key=len)] if matching else None


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.lower()))
