"""This module runs one node's ranks under torchrun's elastic agent, until they finish or one goes wrong."""

import json
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain

from torch.distributed.elastic.agent.server import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from launcher.node.diagnosis import Report
from launcher.node.rendezvous import Nodes
from parallel.torch_internals import AgentHooks
from results.store.feed import Feed
from results.store.folder import SweepFolder
from results.store.records import Point
from workloads import rank
from workloads.registry import config_of
from workloads.runtime import freezes, processes
from workloads.runtime.agent_link import DUMP_STACKS
from workloads.runtime.interference import Interference, Presence

# These are the reasons for which an agent stops its ranks.
CRASH, TIMEOUT, TIME_LIMIT = "crash", "timeout", "time limit"

_SETTLE_S = 0.3  # the wait for the rank that failed first, as a peer may report its error sooner
_ANSWER_S = 5  # the time that ranks get to report where they are
_GRACE_S = 3  # between SIGTERM and SIGKILL
_EXIT_S = 20  # the time that ranks get to close their process groups after the last point
_LOOK_S = 1  # between checks that the folder still exists, and that the point still belongs to this runner


@dataclass(frozen=True)
class Outcome:
    """An Outcome says how one launch of ranks ended, over all nodes."""

    why: str  # empty if the ranks were not stopped
    at: int  # the index of the point that ran when they were stopped; they may have got further since
    reports: list[Report]  # by rank
    frozen: bool = False  # whether any were frozen for a while in that point


def launch(
    folder: SweepFolder,
    points: list[Point],
    nodes: Nodes,
    out_of_time: Callable[[], bool],
    last_tries: Collection[str] = (),
    neighbours: Presence | None = None,
    feed: Feed | None = None,
) -> Outcome:
    """Run the points on new ranks.

    The points in `last_tries` keep their timings even if ranks were frozen. The points that `feed` brings
    are appended to `points`.
    """
    _await_forkserver()
    store = nodes.open_store() if nodes.leads else None
    port = nodes.gather(store.port if store else None)[0]
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    watch, interference = freezes.Watch(last_tries), Interference(neighbours)
    ranks = points[0].processes // nodes.size
    on_gpus = nullcontext() if config_of(points[0]).device == "cpu" else interference.watching(ranks)
    spec = WorkerSpec(
        role="rank",
        local_world_size=ranks,
        entrypoint=rank.main,
        args=(str(folder.path), points, theirs, watch, interference, feed),
        rdzv_handler=StaticTCPRendezvous(
            nodes.address, port, nodes.index, nodes.size, points[0].id, timeout=int(nodes.timeout_s) + 1
        ),
        max_restarts=0,
        monitor_interval=0.05,
    )
    with ours, theirs, watch.running(), on_gpus, tempfile.TemporaryDirectory(prefix="shardsweep-") as scratch:
        agent = _Agent(spec, scratch, folder, points, nodes, ours, watch, out_of_time, feed)
        agent.run()
    local_reports = [vars(report) for report in agent.reports.values()]
    outcomes = nodes.gather([agent.why, agent.current, local_reports, agent.frozen])
    whys, positions, reports_by_node, frozen = zip(*outcomes, strict=True)
    reports = [Report(**fields) for fields in chain(*reports_by_node)]
    return Outcome(max(whys), min(positions), reports, any(frozen))


def _await_forkserver() -> None:
    """Wait until the fork server has imported its modules, so that no point's clock runs meanwhile."""
    process = multiprocessing.get_context("forkserver").Process()
    process.start()
    process.join()


class _Agent(AgentHooks, LocalElasticAgent):
    """This agent enforces each point's timeout, and collects evidence when a rank fails.

    torch's default monitor would end the other ranks before they could be asked, and report only one exit
    code.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        scratch: str,
        folder: SweepFolder,
        points: list[Point],
        nodes: Nodes,
        link: socket.socket,
        watch: freezes.Watch,
        out_of_time: Callable[[], bool],
        feed: Feed | None,
    ) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=scratch), start_method="forkserver")
        self.folder = folder
        self.points = points
        self.nodes = nodes
        self.link = link
        self.watch = watch
        self.out_of_time = out_of_time
        self.feed = feed
        self._next_look = 0.0
        first = nodes.index * spec.local_world_size
        self.reports = {index: Report(index) for index in range(first, first + spec.local_world_size)}
        self.why = ""
        self.frozen = False
        self._helpers = processes.descendants()  # multiprocessing's helpers, which outlive these ranks
        self.current = -1  # the index of the running point
        self._since = 0.0  # when it began
        self._oom_kills = 0  # the kernel's count when it began
        # The ranks' frozen seconds when the current point began, and when the link was last read.
        self._frozen_before = self._frozen_lately = 0.0

    def monitor(self) -> RunResult:
        if time.monotonic() >= self._next_look:
            self.folder.require()
            self._read_link()
            saved = min(report.saved for report in self.reports.values())
            if saved < len(self.points):
                self.folder.require_runner_of(self.points[saved].id)
            self._next_look = time.monotonic() + _LOOK_S
        now, frozen_s = time.monotonic(), self.watch.seconds()
        codes = self._exit_codes()  # before the link is read, so that a dead rank's last message is in it
        self._read_link()
        if self._ranks_await_points():
            self._since = now
        # No rank begins a point before every rank, on every node, has saved the last.
        current = max(1, *(report.begun for report in self.reports.values())) - 1
        if current != self.current:
            self.current = current
            self._since = now
            self._oom_kills = processes.oom_kills()
            self._frozen_before = self._frozen_lately
        self._frozen_lately = frozen_s
        elapsed = now - self._since - (frozen_s - self._frozen_before)

        if current == len(self.points):
            if None in codes.values() and elapsed < _EXIT_S:
                return RunResult(WorkerState.HEALTHY)
            self.nodes.gather(None)  # in step with a node that is taking evidence
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(self.reports))
        if any(code is not None for code in codes.values()):
            self.why = self.nodes.alarm(CRASH)
        elif elapsed > config_of(self.points[current]).timeout:
            self.why = self.nodes.alarm(TIMEOUT)
        else:
            self.why = self.nodes.alarm(TIME_LIMIT if self.out_of_time() else "")
        if not self.why:
            return RunResult(WorkerState.HEALTHY)
        self.frozen = self.watch.seconds() > self._frozen_before and not self.watch.hung
        self._take_evidence()
        return RunResult(WorkerState.FAILED)

    def _ranks_await_points(self) -> bool:
        """Take the points that the ranks may have taken from the feed, and return whether they are idle."""
        saved = [report.saved for report in self.reports.values()]
        if self.feed is None or max(saved) < len(self.points):
            return False
        new = self.feed.poll(self.folder)
        self.points += new or []
        return new is not None and min(saved) >= len(self.points) - len(new)

    def _take_evidence(self) -> None:
        """Record the state of each rank, and then end the ranks."""
        if self.why != CRASH:
            self._ask_ranks()
        time.sleep(_SETTLE_S)
        before = self._exit_codes()
        if self.why == CRASH:  # otherwise, an answer that comes only now is no sign of health
            self._read_link()
        oom_kill = processes.oom_kills() > self._oom_kills
        self.nodes.gather(None)  # no node ends its ranks while another is still inspecting its ranks
        processes.end_descendants(signal.SIGTERM, _GRACE_S, self._helpers)
        for index, code in self._exit_codes().items():
            report = self.reports[index]
            report.oom_kill = oom_kill
            report.late = before[index] is None
            # A rank that was already dying of another signal is reported with that signal.
            if not report.late or (code is not None and code < 0 and code != -signal.SIGTERM):
                report.exit_code = code
        self._read_link(only=("begun", "saved"))

    def _ask_ranks(self) -> None:
        """Ask each rank where it is, and have it dump its stacks into its log."""
        self.link.send(b"?")
        deadline = time.monotonic() + _ANSWER_S
        while time.monotonic() < deadline and any(r.moving is None for r in self.reports.values()):
            time.sleep(0.05)
            self._read_link()
        for process in self.rank_processes():
            with suppress(ProcessLookupError):
                if process.exitcode is None:
                    os.kill(process.pid, DUMP_STACKS)

    def _read_link(self, only: Collection[str] = ()) -> None:
        """Copy the ranks' pending messages into their reports. `only` limits the fields that are copied."""
        with suppress(BlockingIOError):
            while message := self.link.recv(2**16, socket.MSG_DONTWAIT):
                facts = json.loads(message)
                for name in facts.keys() & (only or facts):
                    setattr(self.reports[facts["rank"]], name, facts[name])

    def _exit_codes(self) -> dict[int, int | None]:
        return {
            index: process.exitcode
            for index, process in zip(self.reports, self.rank_processes(), strict=True)
        }

    def before_shutdown(self) -> None:
        processes.kill_descendants(self._helpers)
