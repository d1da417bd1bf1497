"""This module explains why a point's ranks stopped. When one rank fails all do, so it finds the first."""

import signal
from dataclasses import dataclass, field

from results.store.records import Ending, RankRecord, Status, one_line
from results.store.state import first_fault, lost_peer
from workloads.runtime.processes import signal_name


@dataclass
class Report:
    """A Report holds all that an agent knows about one of its ranks."""

    rank: int
    begun: int = 0  # how many points it has started; closing down counts as one more
    saved: int = 0  # how many points it has finished

    # The error that it raised.
    status: Status | None = None
    reason: str = ""
    ended: float = 0.0

    exit_code: int | None = None  # None if the agent ended it
    late: bool = False  # it was found dead only as the agent came to end it
    oom_kill: bool = False  # during this point, the kernel killed one of our processes for memory

    # Its answer when time ran out. A rank that is frozen, or holds the interpreter lock, gives none.
    where: str = ""
    waiting: bool = False  # whether it waits in a collective, or for its GPU
    moving: bool | None = None  # whether it is still starting new collectives
    collectives: dict[str, int] = field(default_factory=dict)


def crash(reports: list[Report]) -> Ending:
    """Return the ending of a point in which a rank raised an error or died, naming the rank at fault."""
    raised = [RankRecord(r.rank, "", 0, r.status, r.reason, r.ended) for r in reports if r.status]
    fault = first_fault(raised)
    dead = [report for report in reports if report.exit_code is not None and not report.status]
    # NCCL aborts a rank whose peer has gone, so SIGABRT may be an effect.
    first = [report for report in dead if not report.late and report.exit_code != -signal.SIGABRT]
    if first or (dead and (fault is None or lost_peer(fault))):
        return _death(min(first or dead, key=lambda report: report.exit_code == -signal.SIGABRT))
    if fault is None:
        return Ending(Status.FAILED, "the ranks ended without running it")
    child_killed = reports[fault.rank].oom_kill and "SIGKILL" in fault.reason
    return Ending(Status.OOM if child_killed else fault.status, fault.reason)


def _death(report: Report) -> Ending:
    code = report.exit_code or 0
    if code >= 0:
        return Ending(Status.FAILED, f"rank {report.rank}: exited with code {code} and left no record of why")
    if code == -signal.SIGKILL and report.oom_kill:
        return Ending(
            Status.OOM, f"rank {report.rank}: killed by SIGKILL from the kernel's out-of-memory killer"
        )
    return Ending(Status.FAILED, f"rank {report.rank}: killed by {signal_name(-code)}")


def hang(reports: list[Report], limit: str) -> Ending:
    """Return the ending of a point that ran out of time, naming any ranks that the others wait for."""
    late = f"no result within {limit}"
    if any(report.moving for report in reports):
        reason = f"{late}, though the ranks were still at work"
    elif hung := _hung(reports):
        state = f"is at {hung[0].where}" if hung[0].where else "does not respond"
        who = ", ".join(str(report.rank) for report in hung[:8]) + (", …" if len(hung) > 8 else "")
        if len(hung) == 1:
            reason = f"rank {who}: {late}; it {state}"
        else:
            reason = f"ranks {who}: {late}; the first {state}"
    else:
        reason = f"{late}; every rank is waiting, for a peer or for its GPU"
    return Ending(Status.TIMEOUT, one_line(f"{reason}; the logs hold the stacks"))


def _hung(reports: list[Report]) -> list[Report]:
    """Return the ranks that hold the others up, by the strongest evidence that there is."""
    counts: dict[str, list[int]] = {}
    for report in reports:
        for group, count in report.collectives.items():
            counts.setdefault(group, []).append(count)

    def is_ahead(report: Report) -> bool:
        return any(count > min(counts[group]) for group, count in report.collectives.items())

    def is_behind(report: Report) -> bool:
        return any(count < max(counts[group]) for group, count in report.collectives.items())

    # A rank that has started a collective which a peer has not is held up, whatever its stack shows.
    free = [report for report in reports if not is_ahead(report)]
    if silent := [report for report in reports if not report.where]:
        return silent
    if computing := [report for report in free if not report.waiting]:
        return computing
    return [report for report in free if is_behind(report)]
