"""Runs one job's points under torchrun's elastic agent, and says what became of a point that failed."""

import os
import signal
import socket
import tempfile
import time
from contextlib import suppress
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from results.folder import SweepFolder
from results.records import Ending, Point
from results.state import first_fault, lost_peer, read_state
from workloads import rank

_LOOPBACK = "127.0.0.1"


def run_job(folder: SweepFolder, points: list[Point]) -> bool:
    """A point that kills the ranks costs only itself: the rest go on with new ones. True if none did."""
    clean = True
    while points := [point for point in points if not read_state(folder, point).final]:
        ending = _launch(folder, points)
        stopped = next((point for point in points if not read_state(folder, point).final), None)
        if stopped:
            ending = ending or Ending("failed", "the ranks ended without running it")
            folder.write_ending(stopped.id, ending)
            clean = clean and ending.status in ("skipped", "oom")
    return clean


def _launch(folder: SweepFolder, points: list[Point]) -> Ending | None:
    # Left to itself the store listens on every interface. The agent's own store joins this one by its port.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=60),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    spec = WorkerSpec(
        role="rank",
        local_world_size=points[0].n_gpus,
        entrypoint=rank.main,
        args=(str(folder.path), points),
        rdzv_handler=StaticTCPRendezvous(_LOOPBACK, store.port, 0, 1, points[0].id, timeout=60),
        max_restarts=0,
        monitor_interval=0.05,
    )
    with tempfile.TemporaryDirectory(prefix="shardsweep-") as scratch:
        agent = _Agent(spec, scratch, folder, points)
        result = agent.run()
    return agent.timeout or (agent.diagnose(result) if result.is_failed() else None)


class _Agent(LocalElasticAgent):
    """Adds a time limit for each point. It is kept here because a hung rank cannot be trusted to keep it."""

    def __init__(self, spec: WorkerSpec, scratch: str, folder: SweepFolder, points: list[Point]) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=scratch), start_method="forkserver")
        self.folder, self.points, self.current = folder, points, 0
        self.since: float | None = None
        self.timeout: Ending | None = None

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        point = self._running_point()
        limit = point.config["timeout"]
        self.since = self.since or time.monotonic()
        if result.state == WorkerState.HEALTHY and time.monotonic() - self.since > limit:
            self.timeout = Ending(
                "timeout", f"no result within timeout={limit:g} s; the logs hold the stacks"
            )
            for sent, pause in ((rank.DUMP_STACKS, 0.5), (signal.SIGKILL, 0)):
                for worker in worker_group.workers:
                    with suppress(ProcessLookupError):
                        os.kill(worker.id, sent)
                time.sleep(pause)
            return RunResult(WorkerState.FAILED)
        return result

    def _running_point(self) -> Point:
        """A rank makes a point's folder as it starts it."""
        while self.current + 1 < len(self.points):
            if not self.folder.point_dir(self.points[self.current + 1].id).exists():
                break
            self.current, self.since = self.current + 1, None
        return self.points[self.current]

    def diagnose(self, result: RunResult) -> Ending:
        fault = first_fault(read_state(self.folder, self._running_point()).records)
        if fault and not lost_peer(fault):
            return Ending(fault.status, fault.reason)
        index, failure = min(result.failures.items())
        if failure.exitcode < 0:
            return Ending("failed", f"rank {index}: killed by {failure.signal_name()}")
        if fault and fault.rank == index:
            return Ending(fault.status, fault.reason)
        return Ending(
            "failed", f"rank {index}: exited with code {failure.exitcode} and left no record of why"
        )
