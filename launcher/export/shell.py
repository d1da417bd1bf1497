"""Commands for bash, in which a user's text stays text."""

import re
import shlex
from collections.abc import Iterable, Mapping

from launcher.export.recipe import Recipe

# Whoever starts the command on several nodes sets these.
NODE_RANK, MASTER_ADDR = '"${NODE_RANK:?}"', '"${MASTER_ADDR:?}"'
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def quote(value: object, one_line: bool = False) -> str:
    """One word. What would drive a terminal is escaped, and with `one_line` a line break too."""
    text = str(value)
    if not (_CONTROL.search(text) or (one_line and not text.isprintable())):
        return shlex.quote(text)
    plain = range(0x20, 0x7F)
    data = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if b in plain and chr(b) not in "'\\" else f"\\x{b:02x}" for b in data) + "'"


def option(flag: str, value: object) -> str:
    """A switch if `value` is True. Text that starts with a dash is joined to its flag, or it would be one."""
    if value is True:
        return flag
    return f"{flag}{'=' if str(value).startswith('-') else ' '}{quote(value)}"


def options(values: Mapping[str, object]) -> list[str]:
    """Those that are neither None nor False."""
    return [option(flag, value) for flag, value in values.items() if value is not None and value is not False]


def command(start: str, arguments: Iterable[str]) -> str:
    """A line for each of the `arguments`, which are quoted already."""
    return " \\\n  ".join([start, *arguments])


def started(recipe: Recipe, *words: str) -> str:
    """The `words`, which are quoted already, after the row's variables."""
    return " ".join(
        [*(f"{name}={quote(value, one_line=True)}" for name, value in recipe.env.items()), *words]
    )


def ranks(recipe: Recipe) -> list[str]:
    """torchrun's options for the row's nodes and ranks."""
    nodes = [f"--nnodes={recipe.nodes}", f"--node_rank={NODE_RANK}", f"--master_addr={MASTER_ADDR}"]
    where = nodes if recipe.nodes > 1 else ["--standalone"]
    return [*where, f"--nproc_per_node={recipe.layout.world_size // recipe.nodes}"]
