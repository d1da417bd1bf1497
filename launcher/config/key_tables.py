"""This module lists the config keys from their declarations, for `--keys` and for the manual's tables.

The meaning of a key is the docstring under its field. A meaning that starts with "Internal:" hides the key.
"""

import ast
import inspect
import json
import sys
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from launcher.config import submitit_keys
from launcher.config.limits import FileLimits, SizeLimits
from launcher.config.schema import LAUNCHERS, LayoutRequest, Settings
from workloads.config import Field, PointConfig, Section
from workloads.registry import SPECS

_GROUPS = {name: field.section for name, field in PointConfig.FIELDS.items() if field.section}
del _GROUPS["launcher"]  # each launcher has a table
_LIMITS = ("max_points", *SizeLimits.FIELDS, *FileLimits.FIELDS)
_CHOSEN_BY_GROUP = ("workload.name", "workload.target", "launcher.name")

NAMES = [
    *("point", "sweep", "limits", *_GROUPS),
    *(f"launcher={name}" for name in LAUNCHERS),
    *(f"workload={name}" for name in SPECS),
]


@dataclass(frozen=True)
class KeyRow:
    key: str
    default: str  # empty if it is null or has no items
    meaning: str


def rows(table: str) -> list[KeyRow]:
    """Return the keys of the table with this name, which is one of `NAMES`."""
    group, _, choice = table.partition("=")
    if choice:
        return rows_of(LAUNCHERS[choice] if group == "launcher" else SPECS[choice], f"{group}.")
    if table in _GROUPS:
        return rows_of(_GROUPS[table], f"{table}.")
    if table == "point":
        degree = _row(LayoutRequest, LayoutRequest.FIELDS["degree"], "")
        groups = ("workload", "launcher", *_GROUPS)
        return [degree, *(row for row in rows_of(PointConfig) if row.key not in groups)]
    return [row for row in rows_of(Settings) if (row.key in _LIMITS) == (table == "limits")]


def rows_of(section: type[Section], prefix: str = "") -> list[KeyRow]:
    """Return a row for each key of a section that a user may set."""
    found = []
    for field in section.FIELDS.values():
        if field.section and prefix:
            found += rows_of(field.section, f"{prefix}{field.name}.")
        else:
            found.append(_row(section, field, prefix))
    return [
        row for row in found if row.key not in _CHOSEN_BY_GROUP and not row.meaning.startswith("Internal:")
    ]


def markdown(table: str) -> str:
    """Return a table as Markdown. The table "submitit" says what becomes of each `hydra.launcher` key."""
    if table == "submitit":
        headings = ["`hydra.launcher.`", "Becomes"]
        cells = [[f"`{name}`", rule.meaning] for name, rule in submitit_keys.RULES.items()]
    else:
        headings = ["Key", "Default", "Meaning"]
        cells = [[f"`{row.key}`", row.default and f"`{row.default}`", row.meaning] for row in rows(table)]
    lines = [_markdown_line(headings), "|---" * len(headings) + "|", *map(_markdown_line, cells)]
    return "\n".join(lines) + "\n"


def _markdown_line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _row(section: type[Section], field: Field, prefix: str) -> KeyRow:
    documented = (
        _field_docstrings(base).get(field.name) for base in section.__mro__ if issubclass(base, Section)
    )
    meaning = next(filter(None, documented), "")
    if not all(f"`{choice}`" in meaning for choice in field.choices):
        meaning += f" The choices are {', '.join(f'`{choice}`' for choice in field.choices)}."
    return KeyRow(prefix + field.name, _default_as_text(getattr(section(), field.name)), meaning.strip())


def _default_as_text(default: object) -> str:
    if isinstance(default, dict) and not any(default.values()):
        return ""
    if default in (None, "???", []):
        return ""
    return default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))


@cache
def _field_docstrings(section: type) -> dict[str, str]:
    """Return the string under each field of a class. Python does not keep these, so its source is read."""
    module = ast.parse(inspect.getsource(sys.modules[section.__module__]))
    docstrings = {}
    for node in ast.walk(module):
        if not (isinstance(node, ast.ClassDef) and node.name == section.__name__):
            continue
        for statement, following in pairwise(node.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings
