"""Released names that have no successor, rebuilt from what replaced them. Only `moved.py` refers to these."""

from results.display.columns import rate_figure
from results.report.check_charts import check_charts
from results.report.drawing import Chart
from results.store.migrations import traits_by_name
from results.store.state import State
from results.tables.rows import Row

SETTINGS = ("env", "repeats", "warmup_runs", "timeout", "profile")
MAIN = {name: rate_figure(traits_by_name(name, "local")) for name in ("audio_train", "attention", "generate")}


def main_figure(row: Row) -> str:
    main = MAIN.get(str(row["workload"]))
    return f"{main.show(row[main.column])} {main.heading}" if main and row.get(main.column) else ""


def probe_charts(state: State) -> list[Chart]:
    return check_charts(state, "probe")
