"""The line at the foot of a terminal: the points that are done, the time left, and what is running."""

import time
from collections.abc import Callable
from datetime import timedelta

from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from results import units
from results.store.state import State

_BAR_WIDTH = 16
_MOST_NAMED = 4


class ProgressLine:
    """rich draws it anew, from a thread of its own, at every refresh."""

    def __init__(self, total: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.total, self.done = total, 0
        self.idle = ""  # what it says while no point runs
        self._clock, self._began = clock, clock()
        self._running: dict[str, float] = {}  # and since when
        self._spent_s, self._timed = 0.0, 0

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
        """If the rest take as long as the finished did on average, with as many at once as now."""
        ages = [self._clock() - since for since in list(self._running.values())]
        if not (self._timed and ages):
            return None
        mean = self._spent_s / self._timed
        work = mean * (self.total - self.done - len(ages)) + sum(max(mean - age, 0) for age in ages)
        return work / len(ages) or None  # the last ones have outlasted the estimate

    def __rich__(self) -> Table:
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
        return line


def _clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
