"""Lets released functions that now take a typed config go on taking a plain dict."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, get_origin, get_type_hints


def accept_dicts(module: ModuleType, name: str) -> None:
    """Wrap a module's function, or a method given as `Class.method`."""
    owner_name, _, name = name.rpartition(".")
    owner = getattr(module, owner_name) if owner_name else module
    found = vars(owner)[name]
    setattr(
        owner,
        name,
        classmethod(_wrapped(found.__func__)) if isinstance(found, classmethod) else _wrapped(found),
    )


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(type(value) is dict for value in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        bound, hints = inspect.signature(function).bind(*args, **kwargs), get_type_hints(function)
        plain = {name: value for name, value in bound.arguments.items() if type(value) is dict}
        bound.arguments.update({name: _typed(value, hints.get(name)) for name, value in plain.items()})
        try:
            return function(*bound.args, **bound.kwargs)
        finally:  # some fill their argument in
            for name, value in plain.items():
                _copy_back(bound.arguments[name], value)

    return call


def _typed(value: dict[str, Any], hint: Any) -> Any:
    from workloads.config import PointConfig
    from workloads.registry import spec_of

    kind = get_origin(hint) or hint
    if kind is PointConfig and "workload" in value:
        return spec_of(value).typed(value)
    return kind.of(value) if hasattr(kind, "FIELDS") else value


def _copy_back(typed: dict[str, Any], plain: dict[str, Any]) -> None:
    for key, value in list(typed.items()):
        if hasattr(value, "FIELDS") and isinstance(plain.get(key), dict):
            _copy_back(value, plain[key])
        else:
            plain[key] = value
