"""This module shows a run in a terminal, with a line for each finished point and a progress bar below."""

import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.constrain import Constrain
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from launcher.monitor.progress import Listener
from results import units
from results.display import terminal
from results.display.fitting import WIDTH, wrapped
from results.display.views import view_of
from results.store.logs import failure_log
from results.store.records import Status
from results.store.state import State
from results.tables.merge import Merge

_BAR_WIDTH = 16
_MOST_NAMED = 4


class Terminal(Listener):
    def __init__(self, console: Console, bar: bool = True) -> None:
        self.console = console
        self.merge: Merge | None = None  # the final rows, once a run has got that far
        self._shows_bar = bar and console.is_terminal
        self._line = ProgressLine(0)
        self._bar: Live | None = None
        self._warned: set[int] = set()  # the numbers of ranks that were reported to share devices

    def began(self, merge: Merge) -> None:
        self._line = ProgressLine(sum(not state.final for state in merge.states.values()))
        for point, state in merge.states.items():
            if state.status == Status.RUNNING:  # a queued job got there first
                self._line.start(point)
        if self._shows_bar:
            self._bar = Live(self._line, console=self.console, transient=True, refresh_per_second=2)
            self._bar.start(refresh=True)

    def changed(self, merge: Merge, point: str) -> None:
        row, state, ranks = merge.rows[point], merge.states[point], merge.points[point].n_gpus
        if row.get("shared") and ranks not in self._warned:
            self._warned.add(ranks)
            devices = "cores" if str(row["device"]).startswith("cpu") else "GPUs"
            warning = (
                f"warning: {ranks} ranks share fewer {devices}, so their times say nothing about scaling"
            )
            self.say(warning, "yellow")
        if state.status == Status.RUNNING:
            self._line.start(point)
        elif state.status == Status.PENDING:
            self._line.stop(point)
        else:
            self._line.finish(point, state)
            self._print_finished(merge, point)

    def _print_finished(self, merge: Merge, point: str) -> None:
        row = merge.rows[point]
        status = str(row["status"])
        detail = view_of(merge).progress(row) if status == Status.OK else str(row["reason"])
        prefix = f"[{self._line.done}/{self._line.total}] {point}"
        line = Text(wrapped(f"{prefix}  {status}  {detail}", width=min(WIDTH, self.console.width)))
        start = line.plain.find(status, len(prefix))
        line.stylize(terminal.STYLES.get(status, "red"), start, start + len(status))
        self.console.print(line, soft_wrap=True)
        if log := failure_log(merge.files, merge.points[point], merge.states[point]):
            self.console.print(f"  log: {log}", style="dim", soft_wrap=True)

    def ended(self) -> None:
        if self._bar:
            self._bar.stop()

    def wrote(self, merge: Merge) -> None:
        self.merge = merge

    def waiting(self, what: str, why: str) -> None:
        self._line.idle = f"waiting for {what}"
        self.say(f"Waiting for {what},", "yellow")
        self.console.print(f"  {why}", style="yellow", soft_wrap=True)  # unbroken, as it holds a path

    def stopped_waiting(self) -> None:
        self._line.idle = ""

    def quote(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def say(self, text: str, style: str = "") -> None:
        terminal.print_wrapped(self.console, text, style=style)


class ProgressLine:
    """A ProgressLine shows the finished points, the time left and the running points.

    rich redraws it from another thread.
    """

    def __init__(self, total: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = total
        self.done = 0
        self.idle = ""  # the text to show while no point runs
        self._clock = clock
        self._began = clock()
        self._running: dict[str, float] = {}  # the start time of each running point
        self._spent_s = 0.0  # the total time of the finished points that were timed
        self._timed = 0

    def start(self, point: str) -> None:
        self._running.setdefault(point, self._clock())

    def stop(self, point: str) -> None:
        self._running.pop(point, None)

    def finish(self, point: str, state: State) -> None:
        self.stop(point)
        self.done += 1
        if spans := [record.ended - record.started for record in state.records if record.ended]:
            self._spent_s += max(spans)
            self._timed += 1

    def seconds_left(self) -> float | None:
        """Estimate the time left from the mean time of finished points and the number now running."""
        ages = [self._clock() - since for since in list(self._running.values())]
        if not (self._timed and ages):
            return None
        mean = self._spent_s / self._timed
        work = mean * (self.total - self.done - len(ages)) + sum(max(mean - age, 0) for age in ages)
        return work / len(ages) or None  # zero means that the last points have outlasted the estimate

    def __rich__(self) -> Constrain:
        words = [f"{self.done}/{self.total} points", f"{_clock_time(self._clock() - self._began)} so far"]
        if left := self.seconds_left():
            words.append(f"about {_clock_time(left)} left")
        if running := list(self._running):
            words.append(f"running {units.listed(running, _MOST_NAMED)}")
        elif self.done < self.total:
            words.append(self.idle or "waiting for ranks")
        text = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        line = Table.grid(Column(width=_BAR_WIDTH), text, padding=(0, 1), expand=True)
        line.add_row(ProgressBar(self.total, self.done, _BAR_WIDTH), Text(", ".join(words)))
        return Constrain(line, WIDTH)


def _clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
