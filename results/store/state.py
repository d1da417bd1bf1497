"""This module works out a point's status from its stored records."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from results.store import migrations, validation
from results.store.code import Code, combined
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import Point, RankRecord, Status

UNFINISHED = (Status.PENDING, Status.RUNNING)
NO_RESULT = (*UNFINISHED, Status.CANCELLED)
WENT_WRONG = (Status.FAILED, Status.TIMEOUT, Status.OOM, Status.WRONG)

# A healthy rank raises one of these errors when a peer has died.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|ncclRemoteError|remote process exited", re.I)


@dataclass(frozen=True)
class State:
    """A State holds a point's status, the reason for it, and the records of its ranks.

    Here `ok` only means that every rank finished. The output is checked later, when the row is built.
    """

    status: Status
    reason: str = ""
    records: list[RankRecord] = field(default_factory=list)
    lost_node: bool = False  # a node stopped answering, so a requeued job runs the point again

    @property
    def final(self) -> bool:
        return self.status not in UNFINISHED

    @cached_property
    def code(self) -> Code:
        """Return the fingerprints of the code that the ranks ran. They are empty if none were recorded."""
        return combined(record.code for record in self.records)


def read_state(folder: SweepFolder, point: Point) -> State:
    """Read a point's state from the folder. A damaged file makes the point `failed`."""
    if point.skipped:
        return State(Status.SKIPPED, point.skipped)
    if not folder.started(point.id):
        return State(Status.PENDING)
    try:
        ending = folder.ending(point.id)
    except FolderError as error:
        return State(Status.FAILED, _within(folder, point, error))
    records, damage = read_records(folder, point)
    finished = {record.rank for record in records if record.status == Status.OK}
    if len(finished) == point.processes:
        return State(Status.OK, records=records)
    if ending:
        return State(ending.status, ending.reason, records, ending.lost_node)
    if damage:
        return State(Status.FAILED, damage[0], records)
    if records and len(finished) == len(records):
        # No rank finishes before all have written their first record, so this one was lost.
        missing = min(set(range(point.processes)) - finished)
        return State(Status.FAILED, f"rank {missing}: its record is missing", records)
    return State(Status.RUNNING if records else Status.PENDING, records=records)


def read_records(folder: SweepFolder, point: Point) -> tuple[list[RankRecord], list[str]]:
    """Return the rank records that can be read, and a message for each that cannot."""
    records, damage = [], []
    for rank in range(point.processes):
        try:
            if record := folder.record(point.id, rank):
                migrations.upgrade_record(record, point)
                validation.check_figures(record, point)
                records.append(record)
        except FolderError as error:
            damage.append(f"rank {rank}: {_within(folder, point, error)}")
        except validation.INVALID as error:
            damage.append(f"rank {rank}: rank{rank}.json is damaged: {error}")
    repeats = max([int(point.traits.measured), *(len(record.latencies_s) for record in records)])
    short = [record for record in records if record.status == Status.OK and len(record.latencies_s) < repeats]
    damage += [f"rank {record.rank}: its record lacks timings" for record in short]
    return [record for record in records if record not in short], damage


def _within(folder: SweepFolder, point: Point, error: FolderError) -> str:
    """Return the error's message without the point's directory, since the folder may be moved."""
    return str(error).removeprefix(f"{folder.point_dir(point.id)}/")


def first_fault(records: list[RankRecord]) -> RankRecord | None:
    """Return the record of the rank whose error caused the other ranks' errors, if any rank failed."""
    faults = [record for record in records if record.status not in (Status.OK, Status.RUNNING)]
    return min(faults, key=lambda record: (lost_peer(record), record.ended or 0.0), default=None)


def lost_peer(record: RankRecord) -> bool:
    """Return whether a rank failed only because another rank had died."""
    return bool(_LOST_PEER.search(record.reason))
