"""A check's result as a row of probe.csv, and the rows as a report. No torch."""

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
    """The thing is not there, which is no fault."""


def finding(section: str, check: str, **cells: Cell) -> Finding:
    return dict.fromkeys(FIELDS) | {"section": section, "check": check, "status": "pass", **cells}


def attempt(section: str, check: str, run: Callable[[], Finding | str | None], **cells: Cell) -> Finding:
    """Run one check.

    `run` returns the row's detail, or several of its cells. Whatever it raises is a finding too.
    """
    try:
        result = run()
    except Missing as error:
        result = {"status": "missing", "detail": str(error)}
    except Exception as error:
        result = {"status": "fail", "detail": one_line(f"{type(error).__name__}: {error}")}
    return finding(section, check, **cells | (result if isinstance(result, dict) else {"detail": result}))


def report(findings: list[Finding]) -> str:
    width, lines = max((len(_name(one)) for one in findings), default=0), []
    for section, members in itertools.groupby(findings, lambda one: one["section"]):
        lines.append(f"  {section}")
        lines += [f"    {_name(one):{width}}  {_outcome(one)}" for one in members]
    return "\n".join(lines)


def _name(one: Finding) -> str:
    among = f" among {one['group_ranks']}" if one.get("group_ranks") else ""
    return f"{one['check']} {units.size(one['message_bytes'])}".rstrip() + among


def _outcome(one: Finding) -> str:
    if one["status"] == "fail":
        return f"FAIL: {one['detail']}"
    if one["tflops"]:
        return f"{one['tflops']:.3g} TFLOP/s ({one['detail']})"
    if one["bytes_per_s"]:
        return f"{units.seconds(one['latency_s']):>9}  {units.size(one['bytes_per_s']):>9}/s"
    if one.get("alone_s"):
        return (
            f"{units.seconds(one['together_s'])} on all ranks at once, {units.seconds(one['alone_s'])} alone"
        )
    return str(one["detail"] or one["status"])
