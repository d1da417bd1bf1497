"""This module prints tables and paragraphs, and the results and the verdict at the end of a sweep."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from results.columns import Cell, Row
from results.display import columns, overview
from results.display.fitting import WIDTH, Cells, Fitter, filled, wrapped
from results.display.screen import Screen
from results.display.views import View, view_of
from results.forecast.real_sweep import INVITATION
from results.ranking import verdict, warnings
from results.ranking.tasks import TaskGroup, by_name, task_groups, varying, version_warnings
from results.store.folder import SweepFolder
from results.store.logs import failure_log
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.summary import extra_measures, workload_figures
from results.units import counted

STYLES: dict[str, str] = {
    Status.OK: "green",
    Status.SKIPPED: "dim",
    Status.PENDING: "dim",
    Status.RUNNING: "cyan",
    Status.OOM: "yellow",
}

_MOST_NAMED = 3  # points in one sentence


def make_console() -> Console:
    """Return the console for standard output. It reads no markup, and adds no styles in a pipe or a file."""
    console = Console(file=cast(TextIO, Screen(sys.stdout)), markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # rich must not break paths and commands
    return console


def print_table(
    console: Console,
    rows: Sequence[Cells],
    figures: Sequence[str] = (),
    settings: Collection[str] = (),
    spare: Sequence[str] = (),
    detachable: Collection[str] = (),
) -> None:
    """Print rows of cells within the terminal's width, or within 100 columns in a pipe or a file.

    Empty columns are left out. `figures` names more columns to align as numbers. `Fitter` explains the other
    arguments, which say how to narrow the table.
    """
    if not filled(rows):
        return
    width = console.width if console.is_terminal else WIDTH
    for index, part in enumerate(Fitter(width, settings, spare, detachable).tables(rows)):
        if index:
            console.print()
        _draw_table(console, part, {*columns.NUMBERS, *figures})


def _draw_table(console: Console, rows: Sequence[Cells], numbers: Collection[str]) -> None:
    headings = filled(rows)
    if console.is_terminal:  # the box takes one of the two spaces between columns
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False, pad_edge=False)
    else:
        table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(heading), justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        styles = {"status": STYLES.get(row.get("status", ""), "red")}
        table.add_row(*(Text(row.get(heading, ""), styles.get(heading, "")) for heading in headings))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def print_wrapped(console: Console, text: str, style: str = "") -> None:
    """Print prose within 100 columns, or fewer in a narrow terminal. Continued lines are indented."""
    indent = text.removesuffix(text.lstrip(" "))
    lines = wrapped(text, rest=indent + "  ", width=min(WIDTH, console.width))
    console.print(lines, style=style, soft_wrap=True)


def print_lines(console: Console, lines: Sequence[str], style: str = "") -> None:
    """Print an empty line and then these lines of prose, each wrapped. Print nothing if there are none."""
    if lines:
        console.print()
    for line in lines:
        print_wrapped(console, line, style)


def print_files(console: Console, folder: SweepFolder) -> None:
    """Print the paths of a sweep's two main CSV files."""
    console.print(f"Results: {folder.results_csv}\nSummary: {folder.summary_csv}", soft_wrap=True)


def print_results(console: Console, merge: Merge, full: bool = False) -> None:
    """Print a sweep's table and verdict. Of a large sweep print only an overview, unless `full` is true."""
    rows = [merge.rows[point] for point in merge.points]
    view = view_of(merge)
    full = full or len(rows) <= overview.MOST_POINTS
    if full:
        _print_workload_reports(console, merge)
    if preface := view.preface(rows):
        for line in preface:
            print_wrapped(console, line, "bold")
        console.print()

    if full:
        _print_tables(console, merge, rows, view)
        _print_reasons(console, merge, rows)
    else:
        command = f"shardsweep status --all {shlex.quote(str(merge.folder.path))}"
        console.print(f"This is an overview of {len(rows):,} points. To see every row, run:", soft_wrap=True)
        console.print(f"  {command}\n", soft_wrap=True)
        print_table(console, overview.counts(rows), ["points", *Status])
        print_lines(console, overview.reasons(rows))
    print_lines(console, warnings.of_table(rows, _MOST_NAMED) + view.legend(rows))
    print_verdict(console, merge, full)

    console.print()
    on_cpu = [row for row in rows if str(row["reason"]).startswith("ran on the CPU: ")]
    if on_cpu:
        cause = merge.states[str(on_cpu[0]["point"])].records[0].reason
        warning = f"warning: {len(on_cpu)} of {counted(len(rows), 'point')} {cause}"
        print_wrapped(console, warning, "bold yellow")
    print_files(console, merge.folder)


def _print_workload_reports(console: Console, merge: Merge) -> None:
    for point, state in merge.states.items():
        for record in state.records:
            if record.report:
                console.print(f"{point}, rank {record.rank}\n{record.report}\n", soft_wrap=True)


def _print_tables(console: Console, merge: Merge, rows: list[Row], view: View) -> None:
    """Print one table for each workload, since workloads have few columns in common."""
    swept = merge.folder.plan.swept
    all_cells = view.table(merge)
    figures = workload_figures(merge.points.values(), merge.states)
    speeds = [figure.heading for figure in columns.rates(merge).values()]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    for index, workload in enumerate(workloads):
        table = [cells for row, cells in zip(rows, all_cells, strict=True) if row["workload"] == workload]
        if len(workloads) > 1:
            console.print(f"\n{workload}" if index else str(workload), style="bold")
            varied = varying([row for row in rows if row["workload"] == workload], swept)
            constant = {key: "" for key in swept if key not in varied}
            table = [cells | constant for cells in table]
        numbers = [*view.numbers, *speeds, *figures.get(workload, ()), *extra_measures(rows)]
        print_table(console, table, numbers, swept, view.spare, view.detachable(rows))


def _print_reasons(console: Console, merge: Merge, rows: list[Row]) -> None:
    """Print each reason once with its points, and under a failure the path of the log that explains it."""
    points_of: dict[tuple[Cell, Path | None], list[str]] = defaultdict(list)
    for row, point in zip(rows, merge.points.values(), strict=True):
        if row["reason"]:
            log = failure_log(merge.files, point, merge.states[point.id])
            points_of[row["reason"], log].append(point.id)
    if points_of:
        console.print()
    for (reason, log), points in points_of.items():
        print_wrapped(console, f"{', '.join(points)}: {reason}")
        if log:
            console.print(f"  log: {log}", soft_wrap=True)


def print_verdict(console: Console, merge: Merge, full: bool = False) -> None:
    """Print the verdict of each task. Of a large sweep print only the first few, unless `full` is true."""
    view = view_of(merge)
    tasks = task_groups(merge)
    print_lines(console, version_warnings(tasks, _MOST_NAMED))
    is_small = len(merge.points) <= overview.MOST_POINTS
    shown = tasks if full or is_small else tasks[: overview.MOST_TASKS]
    for name, family in by_name(shown).items():
        _print_family(console, name, family, view)
    if len(shown) < len(tasks):
        more = counted(len(tasks) - len(shown), "more task")
        print_lines(console, [f"`status --all` prints the verdicts for {more}."])
    if command := view.next_command(merge):
        console.print(f"\n{INVITATION}\n  {command}", soft_wrap=True)


def _print_family(console: Console, name: str, family: Sequence[TaskGroup], view: View) -> None:
    """Print the verdicts of the tasks that share a workload and a model."""
    judged = [(task, verdict.contests(task)) for task in family]
    judged = [(task, contests) for task, contests in judged if contests]
    if len(judged) > 1 and all(len(task.rows) == 1 and contests[0].ranks == 1 for task, contests in judged):
        text = f"{view.verdict_title} for {name}: only one rank was tried, so there is no layout to choose."
        print_lines(console, [text])
        return
    for task, contests in judged:
        print_lines(console, [f"{view.verdict_title} for {task.title}"], "bold")
        for contest in contests:
            _print_contest(console, contest, task.settings)


def _print_contest(console: Console, contest: verdict.Contest, settings: Sequence[str]) -> None:
    width = min(WIDTH, console.width)
    for choice in contest.choices:
        sentences = [
            verdict.describe(choice, settings),
            verdict.describe_ties(choice, settings, _MOST_NAMED),
            verdict.describe_closer(choice, settings, _MOST_NAMED),
            *choice.remarks,
        ]
        label = f"{contest.title}, {choice.kind}:"
        paragraph = " ".join([label, *filter(None, sentences)])
        text = Text(wrapped(paragraph, "  ", "    ", width))
        text.highlight_words([label], "green" if choice.kind == "exact" else "yellow")
        console.print(text, soft_wrap=True)
    if contest.absent:
        print_wrapped(console, f"  {contest.title}: {contest.absent}", "dim")
