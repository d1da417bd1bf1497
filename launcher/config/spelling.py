"""Keeps the spelling of text that looks like a number or a boolean, such as `2024_01`, `1.10` or `no`.

Only a key's type says which was meant, and the parsers of YAML and of overrides do not know it. So they leave
a mark that holds both readings, and `choose` picks one after composing. A mark has the form of an
interpolation, which OmegaConf lets into a key of any type.
"""

import json
import re
from typing import Any

_MARK = re.compile(r"\$\{spelt:([^,]+),([^,]+)\}")
# Keys of no declared type, whose values go to another program.
_PASSED_ON = re.compile(
    r"(env|workload\.(vars|patterns)|launcher\.sbatch)\..+|model\.lora(_2)?(\.\d+)?"
    r"|workload\.call\.(negative_)?prompt(_\d)?(\.\d+)?"
)
_FLAGS = re.compile(r"launcher\.sbatch\.(?!comment|kill.on.invalid.dep).+")


def mark(text: str, value: bool | int | float) -> int | str:
    """What a parser gives for `text`, which it reads as `value`."""
    if type(value) is int and str(value) == text:
        return value
    return f"${{spelt:{text},{json.dumps(value)}}}"


def readings(value: Any) -> tuple[str, Any] | None:
    """The text and the value in a mark, or None for anything else."""
    found = _MARK.fullmatch(value) if isinstance(value, str) else None
    return (found[1], json.loads(found[2])) if found else None


def as_text(value: Any) -> Any:
    return both[0] if (both := readings(value)) else value


def choose(key: str, value: Any, takes_text: bool) -> Any:
    """The reading that suits this key, if `value` is a mark."""
    if not (both := readings(value)):
        return value
    text, parsed = both
    is_flag = isinstance(parsed, bool) and _FLAGS.fullmatch(key)
    would_change = _PASSED_ON.fullmatch(key) and not is_flag and json.dumps(parsed) != text
    return text if takes_text or would_change else parsed
