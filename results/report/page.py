"""This module gathers the contents of a sweep's report, and writes its files."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2

from results import units
from results.columns import Row
from results.display.views import view_of
from results.forecast.real_sweep import INVITATION
from results.keys import assignments
from results.ranking import verdict, warnings
from results.ranking.options import options_of
from results.ranking.tasks import TaskGroup, by_name, row_name, task_groups, version_warnings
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

_MOST_CHARTED = 24  # tasks; each takes about a second to draw
_MOST_NAMED = 6  # points in a warning
_MOST_LOGS = 8  # of one point
_MOST_ROWS = 200  # of a table that a workload recorded
_MOST_POINTS = 2000  # in the table
_MOST_LISTED = 200  # of each: verdicts, failed points, skipped points, and texts that ranks printed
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
    """Write the HTML page, the Markdown and the charts into the sweep folder, and return their paths."""
    merge = redacted(merge)
    tasks = task_groups(merge)
    limits = Limits()
    with drawing.styled():
        sections = _sections(merge, tasks, limits)
    charts = {}
    for number, section in enumerate(sections, 1):
        front_charts = [front.chart for front in section.fronts]
        for chart in section.charts + front_charts:
            charts[f"{number}-{chart.name}.png"] = chart
    page = "forecast.html.jinja" if merge.folder.plan.forecast else "report.html.jinja"
    templates = {"report.html": page, "report.md": "report.md.jinja"}
    return write_files(merge.folder.path, templates, _facts(merge, tasks, sections, limits), charts)


def write_files(
    root: Path, templates: dict[str, str], facts: dict[str, Any], charts: dict[str, Chart]
) -> list[Path]:
    """Render templates and save charts under `root`, both by file name. Remove an earlier report's charts."""
    files = {}
    for name, template in templates.items():
        files[root / name] = _templates().get_template(template).render(facts).encode(errors="replace")
    files |= {root / "charts" / name: chart.png for name, chart in charts.items()}
    if charts:
        (root / "charts").mkdir(exist_ok=True)
    for path, content in files.items():
        with atomically(path) as scratch:
            scratch.write_bytes(content)
    for path in root.glob("charts/*.png"):
        if path not in files and drawing.is_ours(path):
            path.unlink()
    return list(files)


def _facts(merge: Merge, tasks: list[TaskGroup], sections: list[Section], limits: Limits) -> dict[str, Any]:
    """Return the variables that the templates use."""
    view = view_of(merge)
    rows = [merge.rows[point] for point in merge.points]
    first = merge.folder.plan.points[0]
    verdicts = [(group, verdict.contests(group)) for group in tasks]
    verdicts = [(group, contests) for group, contests in verdicts if contests]
    printed = []
    for point, state in merge.states.items():
        printed += [(point, record) for record in state.records if record.report]
    reference_pictures: dict[str, int] = {}
    for thumbnail in chain.from_iterable(section.thumbnails for section in sections):
        if thumbnail.reference_picture:
            reference_pictures.setdefault(thumbnail.reference_picture, len(reference_pictures))
    return {
        "name": merge.folder.path.name,
        "view": view,
        "preface": view.preface(rows),
        "next_command": view.next_command(merge),
        "plan": merge.folder.plan,
        "command": "\n".join(shlex.join(["shardsweep", *words]) for words in merge.folder.plan.commands),
        "statuses": Counter(row["status"] for row in rows),
        "verdicts": limits.first(verdicts, _MOST_LISTED, "verdicts"),
        "warnings": version_warnings(tasks, _MOST_NAMED)
        + warnings.of_table(rows, _MOST_NAMED)
        + view.legend(rows),
        "sections": sections,
        "reference_pictures": reference_pictures,
        "table": table.points_table(merge, len(limits.first(rows, _MOST_POINTS, "rows of the table"))),
        "printed": limits.first(printed, _MOST_LISTED, "findings"),
        "tables": merge.workload_tables(),
        "faults": _faults(merge, rows, limits),
        "skipped": limits.first(
            [row for row in rows if row["status"] == Status.SKIPPED], _MOST_LISTED, "skipped points"
        ),
        "environment": merge.environment(),
        "first": first,
        "config": json.dumps(shown_config(merge.folder.plan, first), indent=2, ensure_ascii=False),
        "overrides": {point.id: _overrides(point) for point in merge.points.values()},
        "left_out": limits.summary,
    }


def _sections(merge: Merge, tasks: list[TaskGroup], limits: Limits) -> list[Section]:
    forecast = merge.folder.plan.forecast
    overviews = [] if forecast else _overviews(merge, tasks)
    contested = [index for index, group in enumerate(tasks) if _has_rivals(group)]
    draw = forecast_charts if forecast else layout_charts
    wanted = [make for _, make in overviews]
    wanted += [partial(draw, merge, tasks[index]) for index in contested[:_MOST_CHARTED]]
    total = len(overviews) + len(contested)
    what = "sets of charts"
    drawn = limits.within((make() for make in wanted), _CHART_BYTES, _chart_bytes, total, what)
    if len(drawn) == len(wanted):
        limits.note(len(drawn), total, what)
    charts = dict(zip(contested, drawn[len(overviews) :], strict=False))

    pictures = _thumbnails(merge, tasks, limits)
    sections = [Section(title, made) for (title, _), made in zip(overviews, drawn, strict=False)]
    found = _fronts(merge, tasks, contested, limits)
    for index, group in enumerate(tasks):
        sections.append(
            Section(group.title, charts.get(index, []), pictures[index], group.settings, found.get(index, []))
        )
    return [section for section in sections if section.charts or section.thumbnails or section.fronts]


def _fronts(
    merge: Merge, tasks: list[TaskGroup], contested: list[int], limits: Limits
) -> dict[int, list[Front]]:
    """Return the Pareto fronts of the tasks that have several rows, by their index in `tasks`."""
    made = (fronts(options_of(merge, tasks[index])) for index in contested[:_MOST_CHARTED])
    kept = limits.within(made, _FRONT_BYTES, _front_bytes, len(contested), "tasks' Pareto fronts")
    return dict(zip(contested, kept, strict=False))


def _front_bytes(found: list[Front]) -> int:
    return sum(len(front.chart.png) + 300 * len(front.options) for front in found)


def _overviews(merge: Merge, tasks: list[TaskGroup]) -> list[tuple[str, Callable[[], list[Chart]]]]:
    """Return the title of each section that is not about a single task, and a function that draws it."""
    found: list[tuple[str, Callable[[], list[Chart]]]] = [
        (f"{name}: across the sweep", partial(sweep_charts, family))
        for name, family in by_name(tasks).items()
    ]
    for point, state in merge.states.items():
        if checks := merge.points[point].traits.checks_table:
            found.append((f"{checks}, {point}", partial(check_charts, state, checks)))
    return found


def _thumbnails(merge: Merge, tasks: list[TaskGroup], limits: Limits) -> list[list[gallery.Thumbnail]]:
    """Return the thumbnails of each task, as far as they fit in the page."""

    def made() -> Iterator[tuple[int, gallery.Thumbnail]]:
        for index, group in enumerate(tasks):
            for picture in gallery.thumbnails(merge, group):
                yield index, picture

    total = sum(bool(row.get("image")) for row in merge.rows.values())
    kept = limits.within(made(), _PICTURE_BYTES, lambda pair: pair[1].size, total, "pictures")
    pictures: list[list[gallery.Thumbnail]] = [[] for _ in tasks]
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
    """Return the overrides that run the point's layout again."""
    layout = point.config["parallel"]
    options = ("num_patches", "warmup_steps", "vae", "shard_weights")  # for these, 1 is not the same as unset
    needed = {key: value for key, value in layout.items() if value != 1 or key in options}
    return assignments({f"parallel.{key}": value or None for key, value in needed.items()})


def _logs(merge: Merge, row: Row) -> list[Log]:
    """Return the end of each log that is not empty. The rank that the row's reason names comes first."""
    point = merge.points[str(row["point"])]
    named = re.search(r"\brank (\d+)", str(row["reason"]))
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
            size = log.seek(0, os.SEEK_END)
            log.seek(max(0, size - 2 * _LOG_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    text = secrets.mask_message(plain_text(text).rstrip())  # mask first: a cut could split a secret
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
