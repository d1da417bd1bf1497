"""This module defines the functions that an interpolation can call, such as `${mul:A,B}`."""

import math
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

# A resolver cannot remove its item from a list. So a flag that is off resolves to this text first.
_FLAG_OFF = "\ue000flag is off\ue000"
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def register() -> None:
    """Register our resolvers with OmegaConf. `now` and `hydra` replace those of Hydra."""
    started = datetime.now()  # read once, so that every point of the sweep sees the same time
    OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
    for name, function in (("mul", _multiply), ("div", _divide), ("flag", _flag), ("hydra", _hydra_value)):
        OmegaConf.register_new_resolver(name, function, replace=True)


def without_flags_that_are_off(value: Any) -> Any:
    """Return a resolved config without the list items and the text of each `${flag:...}` that is off."""
    if isinstance(value, dict):
        return {key: without_flags_that_are_off(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_flags_that_are_off(item) for item in value if item != _FLAG_OFF]
    return value.replace(_FLAG_OFF, "") if isinstance(value, str) else value


def _multiply(*factors: Any) -> int | float:
    product = math.prod(_number("mul", factor) for factor in factors)
    return int(product) if product.denominator == 1 else float(product)


def _divide(*arguments: Any) -> int:
    if len(arguments) != 2:
        raise ValueError("div takes two numbers, as in ${div:64,${n_gpus}}")
    dividend, divisor = (_number("div", argument) for argument in arguments)
    if divisor == 0 or dividend % divisor:
        raise ValueError(f"div must give a whole number, and {arguments[0]} / {arguments[1]} is not one")
    return dividend // divisor


def _number(resolver: str, value: Any) -> Fraction:
    """Read a number exactly, so that 0.1 × 3 is 0.3. It may be text, as `1e-3` is in `workload.vars`."""
    try:
        return Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        shown = "null" if value is None else repr(value)
        raise ValueError(f"{resolver} takes numbers, and was given {shown}") from None


def _flag(*arguments: Any) -> str:
    if len(arguments) != 2:
        raise ValueError("flag takes an argument and a boolean, as in ${flag:--amp,${workload.vars.amp}}")
    argument, switch = arguments
    word = str(switch).lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError(f"the flag {argument} needs true or false, and was given {switch!r}")
    return str(argument) if word in _TRUE_WORDS else _FLAG_OFF


def _hydra_value(key: str, *, _root_: DictConfig) -> Any:
    if key == "runtime.cwd":
        return str(Path.cwd())
    value = OmegaConf.select(_root_, f"hydra.{key}")
    if value is None:
        raise ValueError(
            f"${{hydra:{key}}} has no value in shardsweep; "
            "a script gets its point's name as ${point} and its folder as ${point_dir}"
        )
    return value
