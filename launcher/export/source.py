"""Python source, in which a user's text stays text."""

import math

_WIDTH = 100


def call(function: str, *arguments: str, **named: str | None) -> str:
    """A statement, from the source of its arguments. Those that are None are left out."""
    given = [*arguments, *(f"{name}={source}" for name, source in named.items() if source is not None)]
    if len(line := f"{function}({', '.join(given)})") <= _WIDTH:
        return line
    return "\n".join([f"{function}(", *(f"    {one}," for one in given), ")"])


def literal(value: object) -> str:
    """The source of a value of a config."""
    if isinstance(value, float) and not math.isfinite(value):  # as a scheduler's lambda_min_clipped is
        return f'float("{value}")'
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(one)}' for key, one in value.items())}}}"
    if isinstance(value, str) and not set(value) & set("'\""):
        return f'"{repr(value)[1:-1]}"'
    return repr(value)


def if_set(value: object) -> str | None:
    return literal(value) if value else None
