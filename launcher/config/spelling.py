"""This module keeps the spelling of text that looks like a number or a boolean: `2024_01`, `1.10` or `no`.

Only a key's type says which was meant, and the parsers of YAML and of overrides do not know the type. So they
leave a mark that holds both readings, and `choose` picks one after composing. A mark has the form of an
interpolation, because OmegaConf accepts that in a key of any type.
"""

import json
import re
from typing import Any

_MARK = re.compile(r"\$\{spelt:([^,]+),([^,]+)\}")
_SBATCH = r"(launcher\.sbatch|hydra\.launcher\.additional_parameters)"
# These keys have no declared type, and their values go to another program.
_PASSED_ON = re.compile(
    rf"(env|workload\.(vars|patterns)|{_SBATCH})\..+|model\.lora(_2)?(\.\d+)?"
    r"|workload\.call\.(negative_)?prompt(_\d)?(\.\d+)?"
)
_FLAGS = re.compile(rf"{_SBATCH}\.(?!comment|kill.on.invalid.dep).+")


def mark(text: str, value: bool | int | float) -> int | str:
    """Return a mark that holds `text` and its parsed `value`. A plainly written integer needs none."""
    if type(value) is int and str(value) == text:
        return value
    return f"${{spelt:{text},{json.dumps(value)}}}"


def readings(value: Any) -> tuple[str, Any] | None:
    """Return the text and the parsed value in a mark, or None if `value` is not a mark."""
    found = _MARK.fullmatch(value) if isinstance(value, str) else None
    return (found[1], json.loads(found[2])) if found else None


def as_text(value: Any) -> Any:
    """Return the text in a mark. Any other value is returned as it is."""
    both = readings(value)
    return both[0] if both else value


def choose(key: str, value: Any, takes_text: bool) -> Any:
    """Return the reading of a mark that suits this key. Any other value is returned as it is."""
    both = readings(value)
    if not both:
        return value
    text, parsed = both
    is_flag = isinstance(parsed, bool) and _FLAGS.fullmatch(key)
    would_change = _PASSED_ON.fullmatch(key) and not is_flag and json.dumps(parsed) != text
    return text if takes_text or would_change else parsed
