"""This module turns the result of a check into a row of probe.csv, and formats the rows as text."""

import itertools
from collections.abc import Callable

from results import units
from results.store.records import Cell, one_line

Finding = dict[str, Cell]

FIELDS: tuple[str, ...] = ("section", "check", "status", "detail", "tflops")
FIELDS += ("message_bytes", "latency_s", "bytes_per_s", "blocking_s", "overlapped_s", "group_ranks")
FIELDS += tuple(f"{name}_{end}_s" for name in ("blocking", "overlapped") for end in ("low", "high"))
FIELDS += tuple(f"{name}{end}_s" for name in ("together", "alone") for end in ("", "_low", "_high"))


class Missing(Exception):
    """A check raises this when the thing that it tests is absent. That does not count as a failure."""


def finding(section: str, check: str, **cells: Cell) -> Finding:
    return dict.fromkeys(FIELDS) | {"section": section, "check": check, "status": "pass", **cells}


def attempt(section: str, check: str, run: Callable[[], Finding | str | None], **cells: Cell) -> Finding:
    """Run a check and return its row. An exception gives a row with the status `fail` or `missing`.

    `run` returns either the row's `detail` or a dict of several cells.
    """
    try:
        result = run()
    except Missing as error:
        result = {"status": "missing", "detail": str(error)}
    except Exception as error:
        result = {"status": "fail", "detail": one_line(f"{type(error).__name__}: {error}")}
    if not isinstance(result, dict):
        result = {"detail": result}
    return finding(section, check, **cells | result)


def report(findings: list[Finding]) -> str:
    """Return the findings as aligned lines of text, grouped by section."""
    width = max((len(_name(row)) for row in findings), default=0)
    lines = []
    for section, members in itertools.groupby(findings, lambda row: row["section"]):
        lines.append(f"  {section}")
        lines += [f"    {_name(row):{width}}  {_outcome(row)}" for row in members]
    return "\n".join(lines)


def _name(row: Finding) -> str:
    among = f" among {row['group_ranks']}" if row.get("group_ranks") else ""
    return f"{row['check']} {units.size(row['message_bytes'])}".rstrip() + among


def _outcome(row: Finding) -> str:
    if row["status"] == "fail":
        return f"FAIL: {row['detail']}"
    if row["tflops"]:
        return f"{row['tflops']:.3g} TFLOP/s ({row['detail']})"
    if row["bytes_per_s"]:
        return f"{units.seconds(row['latency_s']):>9}  {units.size(row['bytes_per_s']):>9}/s"
    if row.get("alone_s"):
        return (
            f"{units.seconds(row['together_s'])} on all ranks at once, {units.seconds(row['alone_s'])} alone"
        )
    return str(row["detail"] or row["status"])
