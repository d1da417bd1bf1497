"""This module writes commands for bash, and quotes them so that a user's text stays text."""

import re
import shlex
from collections.abc import Iterable, Mapping

from launcher.export.generation import Generation

# Whoever starts the command on several nodes sets these.
NODE_RANK, MASTER_ADDR = '"${NODE_RANK:?}"', '"${MASTER_ADDR:?}"'
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def quote(value: object, one_line: bool = False) -> str:
    """Quote a value as one word. Control characters are escaped, and with `one_line` line breaks are too."""
    text = str(value)
    if not (_CONTROL.search(text) or (one_line and not text.isprintable())):
        return shlex.quote(text)
    escaped = ""
    for byte in text.encode(errors="surrogateescape"):
        is_plain = 0x20 <= byte < 0x7F and chr(byte) not in "'\\"
        escaped += chr(byte) if is_plain else f"\\x{byte:02x}"
    return f"$'{escaped}'"


def option(flag: str, value: object) -> str:
    """Return a flag with its quoted value, or the flag alone if the value is True."""
    if value is True:
        return flag
    separator = "=" if str(value).startswith("-") else " "  # or the value would be read as a flag
    return f"{flag}{separator}{quote(value)}"


def options(values: Mapping[str, object]) -> list[str]:
    """Return an option for each flag whose value is neither None nor False."""
    return [option(flag, value) for flag, value in values.items() if value is not None and value is not False]


def command(start: str, arguments: Iterable[str]) -> str:
    """Return a command with one line for each of the `arguments`, which must be quoted already."""
    return " \\\n  ".join([start, *arguments])


def with_env(generation: Generation, *words: str) -> str:
    """Return the `words`, which must be quoted already, after the assignments of the row's variables."""
    assignments = [f"{name}={quote(value, one_line=True)}" for name, value in generation.env.items()]
    return " ".join([*assignments, *words])


def torchrun_options(generation: Generation) -> list[str]:
    """Return torchrun's options for the row's nodes and ranks."""
    nodes = [f"--nnodes={generation.nodes}", f"--node_rank={NODE_RANK}", f"--master_addr={MASTER_ADDR}"]
    where = nodes if generation.nodes > 1 else ["--standalone"]
    return [*where, f"--nproc_per_node={generation.layout.world_size // generation.nodes}"]
