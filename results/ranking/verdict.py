"""Which layout to use, for each work and number of ranks, and how far to trust that."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from results import units
from results.columns import Row
from results.ranking import warnings
from results.ranking.ranker import KINDS, Ranker, interval, is_lossy, kind, latency, pareto_front
from results.ranking.tasks import TaskGroup, row_name
from results.store.records import Cell, Status
from results.store.traits import Objective, Rate, Traits
from results.tables.rows import is_forecast, number, ranks


@dataclass(frozen=True)
class Choice:
    """The best row of one kind: the fastest, unless there is an objective."""

    kind: str
    row: Row
    ties: list[Row]  # their intervals overlap this row's; the best first
    remarks: list[str]
    rate: Rate | None = None  # its workload's own measure of speed
    objective: Objective | None = None
    gain: float | None = None  # its objective over its baseline's
    closer: list[Row] = field(default_factory=list)  # slower lossy rows that lose less, and still beat exact

    @property
    def score(self) -> str:
        """The objective with its value, if there is one."""
        if self.objective is None:
            return ""
        column = self.objective.column
        gain = f" ({units.ratio(self.gain)} one rank's)" if self.gain is not None else ""
        show = units.size if column.endswith("_bytes") else units.rate
        return f"{column} {show(self.row[column])}{gain}"

    @property
    def speed(self) -> str:
        """That measure with its unit, if there is one."""
        if self.rate is None or not self.row.get(self.rate.column):
            return ""
        return f"{units.rate(self.row[self.rate.column])} {self.rate.heading}"


@dataclass(frozen=True)
class Contest:
    """The rows of one work on one number of ranks and one kind of device."""

    ranks: int
    device: str | None  # named only if the work ran on several kinds
    choices: list[Choice]
    left_out: Counter[str]  # the rows that could not win, by kind

    @property
    def title(self) -> str:
        return units.counted(self.ranks, "rank") + (f" on {self.device}" if self.device else "")

    @property
    def absent(self) -> str:
        rows = ", ".join(f"{count} {why}" for why, count in self.left_out.items())
        return rows and f"{'left out' if self.choices else 'no verdict'}: {rows}"


def contests(group: TaskGroup) -> list[Contest]:
    if not group.traits.ranked:
        return []
    several = len({row.get("device") for row in group.rows} - {None}) > 1
    groups: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for row in group.rows:
        if row["status"] != Status.SKIPPED:
            groups[ranks(row), str(row.get("device") or "") if several else ""].append(row)
    baselines = {row["point"]: row for row in group.rows if row["point"] == row["baseline"]}
    return [
        _contest(count, device or None, rows, baselines, group.traits)
        for (count, device), rows in sorted(groups.items())
    ]


def _contest(
    ranks: int, device: str | None, rows: list[Row], baselines: dict[Cell, Row], traits: Traits
) -> Contest:
    ranker = Ranker(traits.objective)
    left_out = Counter(kind(row) for row in rows if kind(row) not in KINDS)
    fields: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for row in ranker.ranked(row for row in rows if kind(row) in KINDS):
        if traits.objective and ranker.score(row).value == math.inf:
            left_out[f"without {traits.objective.column}"] += 1
        else:
            fields[KINDS.index(kind(row)), is_lossy(row)].append(row)
    exact = next((rivals[0] for rivals in fields.values() if kind(rivals[0]) == "exact"), None)
    choices = [
        _choice(rivals, exact, baselines.get(rivals[0]["baseline"]), traits)
        for _, rivals in sorted(fields.items())
    ]
    return Contest(ranks, device, choices, left_out)


def _choice(rivals: list[Row], exact: Row | None, baseline: Row | None, traits: Traits) -> Choice:
    best, *others = rivals
    name, ranker = kind(best), Ranker(traits.objective)
    if baseline is best or not best.get("speedup"):
        baseline = None
    alone = ranker.score(baseline).value if baseline else math.inf
    remarks = [
        "lossy, with an unknown error" if is_lossy(best) and not quality(best) else "",
        _shortfall(best, exact, "exact", ranker) if exact and exact is not best else "",
        _shortfall(best, baseline, "one rank", ranker) if baseline and alone < math.inf else "",
        *warnings.of_winner(best, others, ranker, baseline),
        "random weights" if name == "lossy" and best.get("quality_note") and quality(best) else "",
    ]
    ties = [row for row in others if not ranker.beats(best, row)]
    gain = ranker.score(best).value / alone if traits.objective and 0 < abs(alone) < math.inf else None
    closer = _closer(rivals, exact, ranker) if name == "lossy" else []
    return Choice(name, best, ties, list(filter(None, remarks)), traits.rate, traits.objective, gain, closer)


def _closer(rivals: list[Row], exact: Row | None, ranker: Ranker) -> list[Row]:
    """Return the rest of the Pareto front of speed and quality, as far as it beats the best exact row."""
    bound = ranker.score(exact).value if exact else math.inf
    sound = [row for row in rivals if ranker.score(row).value < bound and not row.get("quality_note")]
    pictured = any(row.get("worst_psnr_db") is not None for row in sound)

    def costs(row: Row) -> tuple[float, float]:
        loss = -number(row, "worst_psnr_db") if pictured else number(row, "reference_error")
        return ranker.score(row).value, loss

    return [row for row in pareto_front(sound, costs) if row is not rivals[0]]


def _shortfall(row: Row, rival: Row, name: str, ranker: Ranker) -> str:
    """Say how a row fails to beat a rival, if it does."""
    if ranker.beats(row, rival):
        return ""
    worse = "worse" if ranker.objective else "would be slower" if is_forecast(row) else "slower"
    return f"{worse} than {name}" if ranker.beats(rival, row) else f"a tie with {name}"


def describe(choice: Choice, settings: Sequence[str]) -> str:
    row = choice.row
    speedup = units.ratio(row.get("speedup")) if row["baseline"] != row["point"] else ""
    memory = units.size(row["peak_memory_bytes"])
    speedups = [speedup and f"speedup {speedup}", against_reference(row)]
    took = units.seconds(row["latency_s"])
    if is_forecast(row):
        took = f"would take {took} ({show_range(row)})" if show_range(row) else f"would take {took}"
    figures = [took, *speedups, choice.speed, memory]
    if choice.objective:  # the speedup is of the latency, which did not decide
        figures = [choice.score, took, memory]
    return f"{row_name(row, settings)}: {', '.join(filter(None, [*figures, quality(row)]))}"


def show_range(row: Row) -> str:
    low, high = interval(row)
    return units.interval(low, high) if low < high else ""


def describe_ties(choice: Choice, settings: Sequence[str], limit: int | None = None) -> str:
    names = [row_name(row, settings) + (f" ({quality(row)})" if quality(row) else "") for row in choice.ties]
    return f"a tie with {units.listed(names, limit)}" if names else ""


def against_reference(row: Row) -> str:
    """Its speedup over its reference, unless that is its baseline."""
    ratio = units.ratio(row.get("reference_speedup")) if row.get("reference") != row["baseline"] else ""
    return ratio and f"{ratio} the reference's speed"


def describe_closer(choice: Choice, settings: Sequence[str], limit: int | None = None) -> str:
    names = []
    for row in choice.closer:
        loss = units.decibels(row.get("worst_psnr_db")) or f"error {units.error(row['reference_error'])}"
        names.append(f"{row_name(row, settings)} ({units.seconds(latency(row))}, {loss})")
    return f"slower, but closer to the reference: {units.listed(names, limit)}" if names else ""


def quality(row: Row) -> str:
    """What a lossy row gives up against its reference."""
    if not is_lossy(row):
        return ""
    error = units.error(row.get("reference_error"))
    return ", ".join(filter(None, [error and f"error {error}", picture_quality(row)]))


def picture_quality(row: Row) -> str:
    mean, worst = (units.decibels(row.get(column)) for column in ("reference_psnr_db", "worst_psnr_db"))
    if number(row, "pictures") > 1 and worst != units.decibels(math.inf):
        return f"PSNR {mean}, worst of {row['pictures']} pictures {worst}"
    return mean and f"PSNR {mean}"
