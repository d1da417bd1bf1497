"""Gathers what the report says, and writes its files."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from html import escape
from pathlib import Path

import jinja2

from results import units
from results.columns import Row
from results.display.views import view_of
from results.forecast.real_sweep import INVITATION
from results.ranking import verdict, warnings
from results.ranking.compare import environment
from results.ranking.options import options_of
from results.ranking.tasks import TaskGroup, assignments, by_name, row_name, task_groups, version_warnings
from results.report import drawing, gallery, table
from results.report.check_charts import check_charts
from results.report.drawing import Chart
from results.report.forecast_charts import forecast_charts
from results.report.front_charts import Front, fronts
from results.report.layout_charts import layout_charts
from results.report.limits import Limits
from results.report.redaction import redacted, shown_config
from results.report.sweep_charts import sweep_charts
from results.store.files import atomically
from results.store.records import Point, Status, plain_text
from results.store.secrets import Secrets
from results.tables.merge import Merge
from results.tables.stats import CONFIDENCE

_MOST_CHARTED = 24  # works; each takes about a second to draw
_MOST_NAMED = 6  # points in one caution
_MOST_LOGS = 8  # of one point
_MOST_ROWS = 200  # of a workload's own table
_MOST_POINTS = 2000  # in the table
_MOST_LISTED = 200  # verdicts; failed points; skipped points; texts that ranks printed
_FRONT_BYTES, _CHART_BYTES, _PICTURE_BYTES, _ALL_LOG_BYTES = 2_000_000, 3_500_000, 7_000_000, 1_000_000
_LOG_BYTES = 6000


@dataclass(frozen=True)
class Section:
    title: str
    charts: list[Chart]
    thumbnails: list[gallery.Thumbnail] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # for the names on the thumbnails
    fronts: list[Front] = field(default_factory=list)


@dataclass(frozen=True)
class Log:
    path: str
    tail: str
    blamed: bool


def write_report(merge: Merge) -> list[Path]:
    """Writes the page, the Markdown and the charts into the sweep folder, and returns their paths."""
    merge = redacted(merge)
    work, root, view = task_groups(merge), merge.folder.path, view_of(merge)
    page, limits = "forecast" if merge.folder.plan.forecast else "report", Limits()
    with drawing.styled():
        sections = _sections(merge, work, limits)
    charts = {
        f"{number}-{chart.name}.png": chart
        for number, section in enumerate(sections, 1)
        for chart in (*section.charts, *(front.chart for front in section.fronts))
    }
    rows = [merge.rows[point] for point in merge.points]
    verdicts = [(group, contests) for group in work if (contests := verdict.contests(group))]
    printed = [(p, r) for p, state in merge.states.items() for r in state.records if r.report]
    besides = [one.beside for section in sections for one in section.thumbnails if one.beside]
    facts = {
        "name": root.name,
        "view": view,
        "preface": view.preface(rows),
        "next_command": view.next_command(merge),
        "plan": merge.folder.plan,
        "command": "\n".join(shlex.join(["shardsweep", *one]) for one in merge.folder.plan.commands),
        "statuses": Counter(row["status"] for row in rows),
        "verdicts": limits.first(verdicts, _MOST_LISTED, "verdicts"),
        "cautions": version_warnings(work, _MOST_NAMED)
        + warnings.of_table(rows, _MOST_NAMED)
        + view.legend(rows),
        "sections": sections,
        "besides": {uri: n for n, uri in enumerate(dict.fromkeys(besides))},
        "table": table.points_table(merge, len(limits.first(rows, _MOST_POINTS, "rows of the table"))),
        "printed": limits.first(printed, _MOST_LISTED, "findings"),
        "tables": merge.workload_tables(),
        "faults": _faults(merge, rows, limits),
        "skipped": limits.first(
            [row for row in rows if row["status"] == Status.SKIPPED], _MOST_LISTED, "skipped points"
        ),
        "environment": environment(merge),
        "first": (first := merge.folder.plan.points[0]),
        "config": json.dumps(shown_config(merge.folder.plan, first), indent=2, ensure_ascii=False),
        "overrides": {point.id: _overrides(point) for point in merge.points.values()},
        "left_out": limits.summary,
    }
    files = {
        root / name: _templates().get_template(template).render(facts).encode(errors="replace")
        for name, template in (("report.html", f"{page}.html.jinja"), ("report.md", "report.md.jinja"))
    }
    files |= {root / "charts" / name: chart.png for name, chart in charts.items()}
    if charts:
        (root / "charts").mkdir(exist_ok=True)
    for path, content in files.items():
        with atomically(path) as scratch:
            scratch.write_bytes(content)
    for path in root.glob("charts/*.png"):
        if path not in files and drawing.is_ours(path):  # from an earlier report
            path.unlink()
    return list(files)


def _sections(merge: Merge, work: list[TaskGroup], limits: Limits) -> list[Section]:
    forecast = merge.folder.plan.forecast
    overviews = [] if forecast else _overviews(merge, work)
    rivals = [index for index, group in enumerate(work) if _has_rivals(group)]
    draw = forecast_charts if forecast else layout_charts
    wanted = [one for _, one in overviews] + [partial(draw, merge, work[i]) for i in rivals[:_MOST_CHARTED]]
    total, what = len(overviews) + len(rivals), "sets of charts"
    drawn = limits.within((one() for one in wanted), _CHART_BYTES, _chart_bytes, total, what)
    if len(drawn) == len(wanted):
        limits.note(len(drawn), total, what)
    charts = dict(zip(rivals, drawn[len(overviews) :], strict=False))

    pictures = _thumbnails(merge, work, limits)
    sections = [Section(title, one) for (title, _), one in zip(overviews, drawn, strict=False)]
    found = _fronts(merge, work, rivals, limits)
    for index, group in enumerate(work):
        own = charts.get(index, []), pictures[index], group.settings, found.get(index, [])
        sections.append(Section(group.title, *own))
    return [section for section in sections if section.charts or section.thumbnails or section.fronts]


def _fronts(merge: Merge, work: list[TaskGroup], rivals: list[int], limits: Limits) -> dict[int, list[Front]]:
    """Of the works that have rows to choose between, by their places in `work`."""
    made = (fronts(options_of(merge, work[index])) for index in rivals[:_MOST_CHARTED])
    kept = limits.within(made, _FRONT_BYTES, _front_bytes, len(rivals), "works' fronts")
    return dict(zip(rivals, kept, strict=False))


def _front_bytes(found: list[Front]) -> int:
    return sum(len(front.chart.png) + 300 * len(front.options) for front in found)


def _overviews(merge: Merge, work: list[TaskGroup]) -> list[tuple[str, Callable[[], list[Chart]]]]:
    """The titles of the sections that are of no one work, and what draws each."""
    found: list[tuple[str, Callable[[], list[Chart]]]] = [
        (f"{name}: across the sweep", partial(sweep_charts, family)) for name, family in by_name(work).items()
    ]
    for point, state in merge.states.items():
        if checks := merge.points[point].traits.checks_table:
            found.append((f"{checks}, {point}", partial(check_charts, state, checks)))
    return found


def _thumbnails(merge: Merge, work: list[TaskGroup], limits: Limits) -> list[list[gallery.Thumbnail]]:
    """The pictures of each work."""
    made = (
        (index, picture) for index, group in enumerate(work) for picture in gallery.thumbnails(merge, group)
    )
    total = sum(bool(row.get("image")) for row in merge.rows.values())
    kept = limits.within(made, _PICTURE_BYTES, lambda pair: pair[1].size, total, "pictures")
    pictures: list[list[gallery.Thumbnail]] = [[] for _ in work]
    for index, picture in kept:
        pictures[index].append(picture)
    return pictures


def _faults(merge: Merge, rows: list[Row], limits: Limits) -> list[tuple[Row, list[Log]]]:
    faulty = [row for row in rows if row["status"] not in (Status.OK, Status.SKIPPED, Status.PENDING)]
    listed = limits.first(faulty, _MOST_LISTED, "failed points")
    tails = (_logs(merge, row) for row in listed)
    logs = limits.within(tails, _ALL_LOG_BYTES, _log_bytes, len(listed), "listed failures' logs")
    return [(row, logs[index] if index < len(logs) else []) for index, row in enumerate(listed)]


def _chart_bytes(charts: list[Chart]) -> int:
    return sum(len(chart.png) for chart in charts)


def _log_bytes(logs: list[Log]) -> int:
    return sum(len(escape(log.tail).encode()) for log in logs)


def _has_rivals(group: TaskGroup) -> bool:
    return sum(row["status"] in (Status.OK, Status.WRONG) for row in group.rows) > 1


def _overrides(point: Point) -> str:
    """What to type to run the point's layout again."""
    layout = point.config["parallel"]
    options = ("num_patches", "warmup_steps", "vae", "shard_weights")  # for these, 1 is not the same as unset
    return assignments(
        {f"parallel.{key}": value or None for key, value in layout.items() if value != 1 or key in options}
    )


def _logs(merge: Merge, row: Row) -> list[Log]:
    """The end of each log that has anything in it; first, that of the rank which the reason names."""
    point, named = merge.points[str(row["point"])], re.search(r"\brank (\d+)", str(row["reason"]))
    blamed = int(named[1]) if named else None
    logs = []
    for rank in sorted(range(point.n_gpus), key=lambda rank: rank != blamed):
        path = merge.folder.log(point.id, rank)
        if tail := _tail(path, merge.folder.secrets):
            logs.append(Log(path.relative_to(merge.folder.path).as_posix(), tail, rank == blamed))
    return logs[:_MOST_LOGS]


def _tail(path: Path, secrets: Secrets) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2 * _LOG_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    text = secrets.mask_message(plain_text(text).rstrip())  # before it is cut, or half a secret could stay
    return text if len(text) <= _LOG_BYTES else f"…{text[-_LOG_BYTES:]}"


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals |= {
        "units": units,
        "verdict": verdict,
        "row_name": row_name,
        "INVITATION": INVITATION,
    }
    templates.globals |= {"CONFIDENCE": CONFIDENCE, "GAIN": gallery.GAIN, "MOST_ROWS": _MOST_ROWS}
    templates.filters |= {"data_uri": gallery.data_uri, "shown": table.shown}
    templates.filters |= {"markdown": table.markdown, "plain": table.escape}
    return templates
