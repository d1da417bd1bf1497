"""This module follows each point through a series of sweeps, and finds where its circumstances changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum

from results.columns import Row
from results.errors import ShardsweepError
from results.ranking.compare import Matcher
from results.store.records import Point, Status
from results.tables.history import Sweep

# All other entries of a sweep's environment are versions.
_NOT_VERSIONS = ("device name", "host", "threads", "variables")


class Cause(StrEnum):
    COMMIT = "commit"
    VERSIONS = "versions"
    DEVICE = "device"


@dataclass(frozen=True, order=True)
class Change:
    """A change says that a sweep ran with another commit, version or device than the sweep before it."""

    sweep: int  # the index of the first sweep with the new value
    cause: Cause
    name: str
    old: str
    new: str


@dataclass
class Trend:
    """A trend holds the rows of one point in every sweep that has it."""

    newest: Sweep  # the newest sweep that has the point
    point: Point  # as that sweep planned it
    rows: dict[int, Row] = field(default_factory=dict)  # by the index of the sweep

    def changes(self, sweeps: Sequence[Sweep]) -> Iterator[Change]:
        """Yield each change in the point's circumstances. A value that was not recorded is no change."""
        known: dict[str, str] = {}
        for index, row in sorted(self.rows.items()):
            for cause, name, value in _circumstances(sweeps[index], row):
                if known.get(name, value) != value:
                    yield Change(index, cause, name, known[name], value)
                known[name] = value


def _circumstances(sweep: Sweep, row: Row) -> Iterator[tuple[Cause, str, str]]:
    for cause in (Cause.COMMIT, Cause.DEVICE):
        if row.get(cause):
            yield cause, cause.value, str(row[cause])
    for name, value in sweep.environment.items():
        if name not in _NOT_VERSIONS:
            yield Cause.VERSIONS, name, value


def start_time(sweep: Sweep) -> datetime:
    """Return when the sweep's first point started, or when the sweep was planned if none did."""
    starts = [str(row["started_at"]) for row in sweep.rows.values() if row.get("started_at")]
    try:
        return datetime.fromisoformat(min(starts, default=sweep.created)).astimezone(UTC)
    except ValueError:  # a plan's `created` may hold any text
        return datetime.fromtimestamp(0, UTC)


def measured_in_order(sweeps: Sequence[Sweep]) -> tuple[list[Sweep], list[str]]:
    """Return the measured sweeps, the oldest first, and a sentence for each forecast that is left out."""
    measured = sorted((sweep for sweep in sweeps if not sweep.forecast), key=start_time)
    left_out = [
        f"{sweep.folder.path} is a forecast, so it is left out." for sweep in sweeps if sweep.forecast
    ]
    if not measured:
        raise ShardsweepError("these folders hold only forecasts; a history needs measured sweeps")
    return measured, left_out


def trends(sweeps: Sequence[Sweep]) -> list[Trend]:
    """Return a trend for each point of the sweeps, which are given oldest first.

    Points match as they do for `compare`. Those of the newest sweep come first, in the order of its plan.
    """
    found: list[Trend] = []
    # For each sweep that brought up points which no newer sweep has: its matcher, and those points' trends.
    anchors: list[tuple[Matcher, dict[str, Trend]]] = []
    for index, sweep in reversed(list(enumerate(sweeps))):
        unplaced = {point: row for point, row in sweep.rows.items() if row["status"] != Status.SKIPPED}
        for matcher, anchored in anchors:
            if not unplaced:
                break
            for point, partner in matcher.partners(sweep).items():
                if point in unplaced and partner in anchored:
                    anchored[partner].rows[index] = unplaced.pop(point)
        if unplaced:
            points = [point for point in sweep.folder.plan.points if point.id in unplaced]
            anchored = {point.id: Trend(sweep, point, {index: unplaced[point.id]}) for point in points}
            anchors.append((Matcher(sweep), anchored))
            found += anchored.values()
    return found
