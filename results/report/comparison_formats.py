"""This module writes the result of `compare` for other programs: as JSON, Markdown or JUnit XML."""

import json
import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from results.display.fitting import filled
from results.ranking.compare import REGRESSIONS, Outcome, Pair
from results.report.comparison import FIGURES, Summary, memory_ratio
from results.store.records import plain_text

# JUnit's result for each outcome. A test that passed has none, and any other outcome is a skipped test.
_JUNIT_RESULTS = dict.fromkeys(REGRESSIONS, "failure")
_JUNIT_RESULTS |= dict.fromkeys((Outcome.SAME, Outcome.FASTER, Outcome.FIXED), "")
_NOT_XML = re.compile("[\x0b\x0c\ud800-\udfff\ufffe\uffff]")  # besides what `plain_text` removes


def as_json(summary: Summary) -> str:
    comparison = summary.comparison
    differences = summary.differences().items()
    document = {
        "passed": summary.passed,
        "verdict": summary.verdict(),
        "regressions": summary.regressions,
        "threshold": summary.threshold,
        "old": [str(sweep.folder.path) for sweep in comparison.old],
        "new": str(comparison.new.folder.path),
        "points": [_json_point(summary, pair, outcome) for pair, outcome in summary.outcomes],
        "only_old": comparison.only_old,
        "only_new": comparison.only_new,
        "gates": [vars(result) for result in summary.gates],
        "differences": {name: {"old": old, "new": new} for name, (old, new) in differences},
        "notes": summary.notes(),
    }
    # Python writes infinity and NaN as words that are not JSON, and a swept key may have such a value.
    document = json.loads(json.dumps(document), parse_constant=str)
    return json.dumps(document, indent=2)


def _json_point(summary: Summary, pair: Pair, outcome: Outcome) -> dict[str, Any]:
    row = summary.shown_row(pair)
    low, high = pair.ratio_interval or (None, None)
    return {
        "point": row["point"],
        "old_point": pair.a["point"],
        "settings": {key: row.get(key) for key in summary.swept},
        "outcome": outcome,
        "regressed": outcome in REGRESSIONS,
        "old_status": pair.a["status"],
        "new_status": row["status"],
        "reason": row["reason"],
        "old_sweeps": len(pair.latencies),
        "old_latency_s": pair.a.get("latency_s"),
        "new_latency_s": row.get("latency_s"),
        "ratio": pair.ratio,
        "ratio_low": low,
        "ratio_high": high,
        "memory_ratio": memory_ratio(pair),
    }


def as_markdown(summary: Summary) -> str:
    """Return a comment for a pull request.

    Users' text goes into code spans and code blocks. Escaping it would not do, since GitHub would still turn
    `@name` into a mention and an address into a link.
    """
    table = summary.table()
    headings = filled(table)
    rows = [
        [_code(heading) if heading in summary.swept else heading for heading in headings],
        ["--:" if heading in FIGURES else "---" for heading in headings],
    ]
    for cells in sorted(table, key=lambda cells: cells["outcome"] not in REGRESSIONS):
        shown = cells | {key: _code(cells[key]) for key in ("point", "old point", *summary.swept)}
        if cells["outcome"] in REGRESSIONS:
            shown["outcome"] = f"**{cells['outcome']}**"
        rows.append([shown[heading] for heading in headings])
    lines = [f"**{summary.verdict()}**", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += [f"    {line}".rstrip() for line in plain_text(_details(summary)).splitlines()]
    return "\n".join(lines)


def _code(text: str) -> str:
    """Return text as a code span for a table's cell."""
    if not text:
        return ""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    inside = " ".join(text.splitlines()).replace("|", r"\|")
    return f"{fence}{padding}{inside}{padding}{fence}"


def _details(summary: Summary) -> str:
    return "\n\n".join("\n".join(lines) for lines in (summary.folders(), *summary.paragraphs()))


def as_junit(summary: Summary) -> str:
    """Return a test report, with a test case for each point's latency and for each point under each gate."""
    root = ElementTree.Element("testsuites", name="shardsweep compare")
    suite = ElementTree.SubElement(root, "testsuite", name="shardsweep compare")

    def add_case(group: str, name: str, result: str = "", message: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=_xml_text(group), name=_xml_text(name))
        if result:
            ElementTree.SubElement(case, result, message=_xml_text(message)).text = _xml_text(message)

    for pair, outcome in summary.outcomes:
        result = _JUNIT_RESULTS.get(outcome, "skipped")
        add_case("latency", summary.name(pair), result, f"{outcome}: {summary.explain(pair, outcome)}")
    for gate in summary.gates:
        for point in gate.passed:
            add_case(f"gate {gate.gate}", point)
        for point, reason in gate.failures.items():
            add_case(f"gate {gate.gate}", point, "failure", reason)
        for point in gate.unjudged:
            add_case(f"gate {gate.gate}", point, "skipped", "There is no old result to judge it by.")
    for attribute, tag in {"tests": "testcase", "failures": "failure", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    suite.set("errors", "0")
    ElementTree.SubElement(suite, "system-out").text = _xml_text(_details(summary))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii").decode()


def _xml_text(text: str) -> str:
    """Remove the characters that XML cannot hold, even when escaped."""
    return _NOT_XML.sub("", plain_text(text))


FORMATS: dict[str, Callable[[Summary], str]] = {"json": as_json, "markdown": as_markdown, "junit": as_junit}
