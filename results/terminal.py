"""The table that a person reads at the end of a sweep."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from results import units
from results.merge import Merge
from results.records import Cell
from results.rows import Row

STYLES = {"ok": "green", "skipped": "dim", "pending": "dim", "running": "cyan", "oom": "yellow"}
_FIGURES = ("ranks", "latency", "interval", "speedup", "peak memory", "sent", "error")


def make_console() -> Console:
    """Nothing is read as markup. Off a terminal, nothing is wrapped or styled either."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def label(value: Cell) -> str:
    """A config value in a cell. Text is quoted where its edges or its characters would not show."""
    if isinstance(value, str) and (" " in value or not value.isprintable()):
        return repr(value)
    return "" if value is None else str(value)


def print_table(console: Console, rows: Sequence[dict[str, str]]) -> None:
    """Columns with nothing in them are left out."""
    names = [name for name in dict.fromkeys(n for row in rows for n in row) if any(r.get(name) for r in rows)]
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(name), justify="right" if name in _FIGURES else "left", overflow="fold")
    for row in rows:
        styles = {"status": STYLES.get(row.get("status", ""), "red")}
        table.add_row(*(Text(row.get(name, ""), styles.get(name, "")) for name in names))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def print_results(console: Console, merge: Merge) -> None:
    for point, state in merge.states.items():
        for record in state.records:
            if record.report:
                console.print(f"{point}, rank {record.rank}\n{record.report}\n", soft_wrap=True)
    rows = [merge.rows[point] for point in merge.points]
    print_table(console, [_cells(row, merge.folder.plan.swept) for row in rows])
    notes = [f"{row['point']}: {row['reason']}" for row in rows if row["reason"]]
    if any(row.get("shared") for row in rows):
        notes.append("shared: ranks outnumbered the devices, so the row checks the output but has no speedup")
    console.print("\n".join(["", *notes, f"Results: {merge.folder.results_csv}"]), soft_wrap=True)


def _cells(row: Row, swept: Sequence[str]) -> dict[str, str]:
    low, high = units.seconds(row.get("latency_low_s")), units.seconds(row.get("latency_high_s"))
    if low.partition(" ")[2] == high.partition(" ")[2]:
        low = low.partition(" ")[0]
    error = "reference" if row["baseline"] == row["point"] else units.error(row.get("rel_error"))
    return {
        "point": str(row["point"]),
        **{key: label(row.get(key)) for key in swept},
        "status": str(row["status"]),
        "latency": units.seconds(row.get("latency_s")),
        "interval": f"{low}–{high}" if row.get("repeats") not in (None, 1) else "",
        "speedup": "shared" if row.get("shared") else units.ratio(row.get("speedup")),
        "peak memory": units.size(row.get("peak_memory_bytes")),
        "sent": units.size(row.get("sent_bytes")),
        "error": error + ("" if row.get("exact") else " (stale)") if row.get("checked") else "",
    }
