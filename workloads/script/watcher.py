"""Watches the processes of a running program, to count its ranks and to tell whose output is whose."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from results.units import counted
from workloads.runtime import processes
from workloads.script import launchers

# The variables in which launchers give a process its rank, and the number of ranks.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# A process has one of these threads while it is in a process group of torch's.
_GROUP_THREADS = ("gloo_tcp_loop", "pt_gloo_runloop", "pt_nccl_watchdg")
_IN_GROUP = "in a process group"
_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.05, 2.0
_LISTING_SHARE = 0.02  # of a core: listing our processes reads every one on the machine
_SURE_LOOKS = 3  # ranks do not join or leave their group at one instant


@dataclass
class Seen:
    """What is known of one process. Looks are numbered."""

    first_look: int | None = None  # None if it had ended before any look
    last_look: int = 0
    parent: int = 0
    rank: int | None = None
    is_rank: bool = False
    input: str = ""  # the file or pipe of its standard input
    output: str = ""


class ProcessWatcher:
    """The processes that one of our ranks has started in a run, of which `expected` should be ranks."""

    def __init__(self, expected: int, world_size: int, spare: Collection[psutil.Process]) -> None:
        self.expected, self.world_size, self._spare = expected, world_size, spare
        self.seen: dict[int, Seen] = {}
        self.launcher = ""  # such as torchrun, if the program ran one
        self._looks, self._lock = 0, threading.Lock()
        self._most_ranks = 0  # that were seen at once
        self._told_world = self._asked_world = 0  # the largest in any variable, and in any launcher's options
        self._grouped: Counter[int] = Counter()  # looks, by how many processes were in a process group

    @contextmanager
    def watching(self, stop: Callable[[], None]) -> Iterator[None]:
        """Look now and then, and less often as the run goes on. Call `stop` if there are too many ranks."""
        start = time.monotonic()

        def watch(done: threading.Event) -> None:
            pause_s = _FIRST_PAUSE_S
            while not done.wait(pause_s):
                before = time.thread_time()
                self.look()
                if self.has_too_many:
                    return stop()
                pause_s = min(max(_FIRST_PAUSE_S, (time.monotonic() - start) / 30), _LAST_PAUSE_S)
                pause_s = max(pause_s, (time.thread_time() - before) / _LISTING_SHARE)

        with processes.watched_by(watch):
            yield

    def wrote(self, pid: int) -> None:
        """Note that a process has printed. It may have ended since."""
        if pid not in self.seen:
            self.look()
        self.seen.setdefault(pid, Seen()).last_look = self._looks

    def look(self) -> None:
        with self._lock:
            self._looks += 1
            ranks: dict[str, set[int]] = defaultdict(set)  # by each sign of a rank
            for process in processes.descendants():
                with suppress(psutil.Error, OSError):  # it has ended
                    if process not in self._spare and process.status() != psutil.STATUS_ZOMBIE:
                        self._note(process, ranks)
            self._grouped[len(ranks[_IN_GROUP])] += 1
            self._most_ranks = max(self._most_ranks, *map(len, ranks.values()))

    def _note(self, process: psutil.Process, ranks: dict[str, set[int]]) -> None:
        seen = self.seen.setdefault(process.pid, Seen(self._looks, parent=process.ppid()))
        seen.last_look, environment = self._looks, process.environ()
        numbers = _numbers(environment, _RANKS)
        seen.rank = next(iter(numbers.values()), seen.rank)
        for name, number in numbers.items():
            ranks[name].add(number)
        self._told_world = max([self._told_world, *_numbers(environment, _SIZES).values()])
        if launcher := launchers.in_command(process.cmdline()):
            self.launcher = launcher.name
            copies = self.world_size // self.expected if launcher.is_per_node else 1
            self._asked_world = max(self._asked_world, (launcher.ranks or 0) * copies)
        folder = Path("/proc", str(process.pid))
        in_group = any(comm.read_text().strip() in _GROUP_THREADS for comm in folder.glob("task/*/comm"))
        if in_group and not self._helps_a_rank(seen, ranks[_IN_GROUP]):
            ranks[_IN_GROUP].add(process.pid)
        seen.is_rank |= bool(numbers) or process.pid in ranks[_IN_GROUP]
        seen.input, seen.output = (str((folder / "fd" / number).readlink()) for number in "01")

    def _helps_a_rank(self, seen: Seen, grouped: Collection[int]) -> bool:
        """Whether a process works for its parent's rank, as the writer of torch's checkpoints does."""
        return seen.rank is not None and seen.parent in grouped and self.seen[seen.parent].rank == seen.rank

    def count_timers(self, pids: Collection[int | None]) -> None:
        """Count as ranks the processes of one parent that ran at once and each reported a latency."""
        timers = [seen for pid, seen in self.seen.items() if pid in pids and seen.first_look]
        for timer in timers:
            start = timer.first_look or 0
            siblings = (other for other in timers if other.parent == timer.parent)
            at_once = sum((other.first_look or 0) <= start <= other.last_look for other in siblings)
            self._most_ranks = max(self._most_ranks, at_once)

    @property
    def has_too_many(self) -> bool:
        return self._most_ranks > self.expected or max(self._told_world, self._asked_world) > self.world_size

    @property
    def saw_ranks(self) -> bool:
        return bool(self._told_world) or self._most_ranks == self.expected

    def miscount(self) -> str:
        """Say how many ranks the program ran, if that is not the number that its row has."""
        world = max(self._told_world, self._asked_world) if self.has_too_many else self._told_world
        if (world := world or self._asked_world) not in (0, self.world_size):
            return counted(world, "rank")
        grouped = max(self._grouped, default=0)
        has_too_few = not self.saw_ranks and grouped and self._grouped[grouped] >= _SURE_LOOKS
        if self.has_too_many or has_too_few:
            return counted(self._most_ranks * self.world_size // self.expected, "rank")
        return ""

    def follows(self, later: int | None, earlier: int | None) -> bool:
        """Whether one process is known to have started after another had ended."""
        first_look = self.seen.get(later or 0, Seen()).first_look
        return earlier in self.seen and (first_look or 0) > self.seen[earlier or 0].last_look

    def relays(self, pid: int | None) -> bool:
        """Whether a process may have printed what ranks wrote elsewhere, as `tee` does."""
        if pid is None:
            return True
        writer = self.seen.get(pid, Seen())
        if writer.is_rank or not writer.output:
            return False
        elsewhere = (
            seen for seen in self.seen.values() if seen.output not in ("", writer.output, os.devnull)
        )
        return any(seen.is_rank or seen.output == writer.input for seen in elsewhere)


def _numbers(environment: Mapping[str, str], names: tuple[str, ...]) -> dict[str, int]:
    return {name: int(environment[name]) for name in names if environment.get(name, "").isdecimal()}
