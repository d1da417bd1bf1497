"""This module watches a running program's processes, to count its ranks and to attribute its output."""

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
_POLLS_TO_BE_SURE = 3  # ranks do not join or leave their group at one instant


@dataclass
class SeenProcess:
    """A SeenProcess holds what is known of one process. Polls are numbered from 1."""

    first_poll: int | None = None  # None if it had ended before any poll
    last_poll: int = 0
    parent: int = 0
    rank: int | None = None
    is_rank: bool = False
    input: str = ""  # the file or pipe of its standard input
    output: str = ""


class ProcessWatcher:
    """A ProcessWatcher follows the processes of one run of a program. `expected` of them should be ranks."""

    def __init__(self, expected: int, world_size: int, spare: Collection[psutil.Process]) -> None:
        self.expected, self.world_size, self._spare = expected, world_size, spare
        self.seen: dict[int, SeenProcess] = {}
        self.launcher = ""  # such as torchrun, if the program ran one
        self._polls = 0
        self._lock = threading.Lock()
        self._most_ranks = 0  # that were seen at once
        self._world_in_variables = 0  # the largest world size in any process's environment
        self._world_in_options = 0  # the largest world size that a launcher's options asked for
        self._polls_by_group_size: Counter[int] = Counter()  # by how many processes were in a process group

    @contextmanager
    def watching(self, stop: Callable[[], None]) -> Iterator[None]:
        """Poll in a thread, less often as the run goes on. Call `stop` if there are too many ranks."""
        start = time.monotonic()

        def watch(done: threading.Event) -> None:
            pause_s = _FIRST_PAUSE_S
            while not done.wait(pause_s):
                before = time.thread_time()
                self.poll()
                if self.has_too_many:
                    return stop()
                pause_s = min(max(_FIRST_PAUSE_S, (time.monotonic() - start) / 30), _LAST_PAUSE_S)
                pause_s = max(pause_s, (time.thread_time() - before) / _LISTING_SHARE)

        with processes.watched_by(watch):
            yield

    def wrote(self, pid: int) -> None:
        """Note that a process has printed. It may have ended since."""
        if pid not in self.seen:
            self.poll()
        self.seen.setdefault(pid, SeenProcess()).last_poll = self._polls

    def poll(self) -> None:
        """Inspect each of the program's processes once."""
        with self._lock:
            self._polls += 1
            ranks: dict[str, set[int]] = defaultdict(set)  # by the variable or thread that shows them
            for process in processes.descendants():
                with suppress(psutil.Error, OSError):  # it has ended
                    if process not in self._spare and process.status() != psutil.STATUS_ZOMBIE:
                        self._note(process, ranks)
            self._polls_by_group_size[len(ranks[_IN_GROUP])] += 1
            self._most_ranks = max(self._most_ranks, *map(len, ranks.values()))

    def _note(self, process: psutil.Process, ranks: dict[str, set[int]]) -> None:
        seen = self.seen.setdefault(process.pid, SeenProcess(self._polls, parent=process.ppid()))
        environment = process.environ()
        seen.last_poll = self._polls
        numbers = _numbers(environment, _RANKS)
        seen.rank = next(iter(numbers.values()), seen.rank)
        for name, number in numbers.items():
            ranks[name].add(number)
        self._world_in_variables = max([self._world_in_variables, *_numbers(environment, _SIZES).values()])
        if launcher := launchers.in_command(process.cmdline()):
            self.launcher = launcher.name
            copies = self.world_size // self.expected if launcher.is_per_node else 1
            self._world_in_options = max(self._world_in_options, (launcher.ranks or 0) * copies)
        folder = Path("/proc", str(process.pid))
        in_group = any(comm.read_text().strip() in _GROUP_THREADS for comm in folder.glob("task/*/comm"))
        if in_group and not self._helps_a_rank(seen, ranks[_IN_GROUP]):
            ranks[_IN_GROUP].add(process.pid)
        seen.is_rank |= bool(numbers) or process.pid in ranks[_IN_GROUP]
        seen.input = str((folder / "fd/0").readlink())
        seen.output = str((folder / "fd/1").readlink())

    def _helps_a_rank(self, seen: SeenProcess, grouped: Collection[int]) -> bool:
        """Return whether a process only assists its parent's rank, as torch's checkpoint writer does."""
        return seen.rank is not None and seen.parent in grouped and self.seen[seen.parent].rank == seen.rank

    def count_timers(self, pids: Collection[int | None]) -> None:
        """Count sibling processes as ranks if they ran at the same time and each reported a latency."""
        timers = [seen for pid, seen in self.seen.items() if pid in pids and seen.first_poll]
        for timer in timers:
            start = timer.first_poll or 0
            siblings = (other for other in timers if other.parent == timer.parent)
            at_once = sum((other.first_poll or 0) <= start <= other.last_poll for other in siblings)
            self._most_ranks = max(self._most_ranks, at_once)

    @property
    def has_too_many(self) -> bool:
        largest_world = max(self._world_in_variables, self._world_in_options)
        return self._most_ranks > self.expected or largest_world > self.world_size

    @property
    def saw_ranks(self) -> bool:
        return bool(self._world_in_variables) or self._most_ranks == self.expected

    def miscount(self) -> str:
        """Return the number of ranks that ran, as in "4 ranks", if it is not the row's number."""
        if self.has_too_many:
            world = max(self._world_in_variables, self._world_in_options)
        else:
            world = self._world_in_variables or self._world_in_options
        if world not in (0, self.world_size):
            return counted(world, "rank")
        largest_group = max(self._polls_by_group_size, default=0)
        is_sure = self._polls_by_group_size[largest_group] >= _POLLS_TO_BE_SURE
        has_too_few = not self.saw_ranks and largest_group and is_sure
        if self.has_too_many or has_too_few:
            return counted(self._most_ranks * self.world_size // self.expected, "rank")
        return ""

    def follows(self, later: int | None, earlier: int | None) -> bool:
        """Return whether one process is known to have started after another had ended."""
        first_poll = self.seen.get(later or 0, SeenProcess()).first_poll
        return earlier in self.seen and (first_poll or 0) > self.seen[earlier or 0].last_poll

    def relays(self, pid: int | None) -> bool:
        """Return whether a process may have passed on the output of ranks, as `tee` does."""
        if pid is None:
            return True
        writer = self.seen.get(pid, SeenProcess())
        if writer.is_rank or not writer.output:
            return False
        ignored = ("", writer.output, os.devnull)
        elsewhere = [seen for seen in self.seen.values() if seen.output not in ignored]
        return any(seen.is_rank or seen.output == writer.input for seen in elsewhere)


def _numbers(environment: Mapping[str, str], names: tuple[str, ...]) -> dict[str, int]:
    return {name: int(environment[name]) for name in names if environment.get(name, "").isdecimal()}
