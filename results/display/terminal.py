"""The table and the verdict that a person reads at the end of a sweep."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, cast

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from results.columns import Row
from results.display import columns, overview
from results.display.screen import Screen
from results.display.views import View, view_of
from results.forecast.real_sweep import INVITATION
from results.ranking import verdict, warnings
from results.ranking.ranker import KINDS
from results.ranking.tasks import TaskGroup, by_name, task_groups, varying, version_warnings
from results.store.records import Status, one_line
from results.tables.merge import Merge
from results.units import counted
from results.units import label as label

STYLES: dict[str, str] = {
    Status.OK: "green",
    Status.SKIPPED: "dim",
    Status.PENDING: "dim",
    Status.RUNNING: "cyan",
    Status.OOM: "yellow",
}

_LABEL_WIDTH = 24
_NAMED = 3  # points in one line of the verdict

Cells = dict[str, str]


def make_console() -> Console:
    """The console that all output goes to.

    Nothing is read as markup. Off a terminal, nothing is wrapped or styled either.
    """
    console = Console(file=cast(TextIO, Screen(sys.stdout)), markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def print_table(console: Console, rows: Sequence[Cells], figures: Sequence[str] = ()) -> None:
    """Print rows of cells.

    Columns with nothing in them are left out. `figures` names more columns to align as numbers.
    """
    names, numbers = columns.filled(rows), {*columns.NUMBERS, *figures}
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(name), justify="right" if name in numbers else "left", overflow="fold")
    for row in rows:
        styles = {"status": STYLES.get(row.get("status", ""), "red")}
        table.add_row(*(Text(row.get(name, ""), styles.get(name, "")) for name in names))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def print_lines(console: Console, lines: Sequence[str]) -> None:
    """A paragraph, unless there is nothing to say."""
    if lines:
        console.print("\n".join(["", *lines]), soft_wrap=True)


def print_results(console: Console, merge: Merge, full: bool = False) -> None:
    """The table and the verdict; of a large sweep, a summary, unless `full`."""
    full = full or len(merge.points) <= overview.MOST_POINTS
    for point, state in merge.states.items() if full else ():
        for record in state.records:
            if record.report:
                console.print(f"{point}, rank {record.rank}\n{record.report}\n", soft_wrap=True)
    rows, view = [merge.rows[point] for point in merge.points], view_of(merge)
    if preface := view.preface(rows):
        console.print("\n".join([*preface, ""]), style="bold", soft_wrap=True)
    if full:
        _print_tables(console, merge, rows, view)
        notes = [f"{row['point']}: {row['reason']}" for row in rows if row["reason"]]
    else:
        every = f"shardsweep status --all {shlex.quote(str(merge.folder.path))}"
        console.print(f"A summary of {len(rows):,} points. For every row: {every}\n", soft_wrap=True)
        print_table(console, overview.counts(rows), ["points", *Status])
        notes = overview.reasons(rows)
    print_lines(console, notes + warnings.of_table(rows, _NAMED) + view.legend(rows))
    print_verdict(console, merge, full)
    console.print(f"\nResults: {merge.folder.results_csv}", soft_wrap=True)
    if on_cpu := [row for row in rows if str(row["reason"]).startswith("ran on the CPU: ")]:
        cause = merge.states[str(on_cpu[0]["point"])].records[0].reason
        warning = f"warning: {len(on_cpu)} of {counted(len(rows), 'point')} {cause}"
        console.print(warning, style="bold yellow", soft_wrap=True)


def print_verdict(console: Console, merge: Merge, full: bool = False) -> None:
    """Of a large sweep, that of its first works only, unless `full`."""
    view, work = view_of(merge), task_groups(merge)
    print_lines(console, version_warnings(work, _NAMED))
    shown = work if full or len(merge.points) <= overview.MOST_POINTS else work[: overview.MOST_WORKS]
    _print_contests(console, shown, view)
    if more := len(work) - len(shown):
        print_lines(console, [f"… and {counted(more, 'more work')}, whose verdicts `status --all` prints"])
    if command := view.next_command(merge):
        print_lines(console, [INVITATION, f"  {command}"])


def _print_contests(console: Console, work: Sequence[TaskGroup], view: View) -> None:
    for name, family in by_name(work).items():
        judged = [(group, found) for group in family if (found := verdict.contests(group))]
        if len(judged) > 1 and all(len(group.rows) == 1 and found[0].ranks == 1 for group, found in judged):
            console.print(
                f"\n{view.verdict_title} for {name}: only one rank was tried, so there is no layout to choose"
            )
            continue
        for group, contests in judged:
            console.print(f"\n{view.verdict_title} for {group.title}", style="bold", soft_wrap=True)
            width = max(len(contest.title) for contest in contests)
            for contest in contests:
                for index, line in enumerate(_contest_lines(contest, group.settings)):
                    title = "" if index else contest.title
                    console.print(Text.assemble(f"  {title:{width}}  ", line), soft_wrap=True)


def _print_tables(console: Console, merge: Merge, rows: list[Row], view: View) -> None:
    """Print the results. One a workload: they have few columns in common."""
    swept, own, cells = merge.folder.plan.swept, columns.workload_figures(merge), view.table(merge)
    speeds = [figure.heading for figure in columns.rates(merge).values()]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    for index, workload in enumerate(workloads):
        table = [one for row, one in zip(rows, cells, strict=True) if row["workload"] == workload]
        if len(workloads) > 1:
            console.print(f"\n{workload}" if index else str(workload), style="bold")
            same = set(swept).difference(varying([row for row in rows if row["workload"] == workload], swept))
            table = [one | dict.fromkeys(same, "") for one in table]
        tries = list(_ever_narrower(table, swept, view.spare))
        fitting = next((one for one in tries if _fits(console, one, view.log_width)), tries[-1])
        print_table(console, fitting, [*view.numbers, *speeds, *own.get(workload, ())])


def _contest_lines(contest: verdict.Contest, settings: Sequence[str]) -> Iterator[Text]:
    width = max(map(len, KINDS)) + 2
    for choice in contest.choices:
        style = "green" if choice.kind == "exact" else "yellow"
        yield Text.assemble((choice.kind.ljust(width), style), verdict.describe(choice, settings))
        others = [tell(choice, settings, _NAMED) for tell in (verdict.describe_ties, verdict.describe_closer)]
        for more in filter(None, [*others, "; ".join(choice.remarks)]):
            yield Text(" " * width + more, "dim")
    if contest.absent:
        yield Text(contest.absent, "dim")


def _ever_narrower(table: list[Cells], swept: Sequence[str], spare: Sequence[str]) -> Iterator[list[Cells]]:
    """The table, giving up what is missed least. `results.csv` has it all."""
    yield table
    short = {key: key.removeprefix("workload.") for key in swept}
    short = {key: name if name not in table[0] else key for key, name in short.items()}
    table = [
        {
            short.get(key, key): one_line(text, _LABEL_WIDTH) if key in swept else text
            for key, text in row.items()
        }
        for row in table
    ]
    yield table
    for heading in spare:
        table = [row | {heading: ""} for row in table]
        yield table


def _fits(console: Console, table: list[Cells], log_width: int) -> bool:
    room, gap = (console.width, 3) if console.is_terminal else (log_width, 2)
    widths = [max(map(cell_len, [name, *(row[name] for row in table)])) for name in columns.filled(table)]
    return sum(widths) + gap * (len(widths) - 1) <= room
