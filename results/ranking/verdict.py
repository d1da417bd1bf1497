"""This module finds the best layout for each task and number of ranks, and says so in sentences."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from results import units
from results.columns import Cell, Row
from results.ranking import warnings
from results.ranking.ranker import KINDS, Ranker, interval, is_lossy, kind, latency, pareto_front
from results.ranking.tasks import TaskGroup, row_name
from results.store.records import Status
from results.store.traits import Objective, Rate, Traits
from results.tables.rows import is_forecast, number, ranks


@dataclass(frozen=True)
class Choice:
    """A Choice is the best row of one kind in a contest: the fastest, unless there is an objective."""

    kind: str
    row: Row
    candidates: int  # how many rows of this kind competed
    ties: list[Row]  # the rows whose intervals overlap this row's, the best first
    remarks: list[str]  # sentences
    rate: Rate | None = None  # its workload's measure of speed
    objective: Objective | None = None
    gain: float | None = None  # its objective divided by its baseline's
    closer: list[Row] = field(default_factory=list)  # slower lossy rows that lose less, and still beat exact

    @property
    def score(self) -> str:
        """Return the name and the value of the objective, or an empty string if there is none."""
        if self.objective is None:
            return ""
        column = self.objective.column
        gain = f" ({units.ratio(self.gain)} one rank's)" if self.gain is not None else ""
        show = units.size if column.endswith("_bytes") else units.rate
        return f"{column} {show(self.row[column])}{gain}"

    @property
    def speed(self) -> str:
        """Return the workload's measure of speed with its unit, or an empty string if there is none."""
        if self.rate is None or not self.row.get(self.rate.column):
            return ""
        return f"{units.rate(self.row[self.rate.column])} {self.rate.heading}"


@dataclass(frozen=True)
class Contest:
    """A Contest ranks the rows of one task that ran on the same number of ranks and kind of device."""

    ranks: int
    device: str | None  # named only if the task ran on several kinds
    choices: list[Choice]
    left_out: Counter[str]  # how many rows could not win, by the reason

    @property
    def title(self) -> str:
        return units.counted(self.ranks, "rank") + (f" on {self.device}" if self.device else "")

    @property
    def absent(self) -> str:
        """Return a sentence about the rows that could not win, or an empty string if all could."""
        if not self.left_out:
            return ""
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())
        if not self.choices:
            return f"No point can win ({reasons})."
        return f"{units.counted(self.left_out.total(), 'other point')} cannot win ({reasons})."


def contests(group: TaskGroup) -> list[Contest]:
    """Return a task's contests, by rising number of ranks. A workload that is not ranked has none."""
    if not group.traits.ranked:
        return []
    devices = {row.get("device") for row in group.rows} - {None}
    rows_of: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for row in group.rows:
        if row["status"] != Status.SKIPPED:
            device = str(row.get("device") or "") if len(devices) > 1 else ""
            rows_of[ranks(row), device].append(row)
    baselines = {row["point"]: row for row in group.rows if row["point"] == row["baseline"]}
    return [
        _contest(count, device or None, rows, baselines, group.traits)
        for (count, device), rows in sorted(rows_of.items())
    ]


def _contest(
    ranks: int, device: str | None, rows: list[Row], baselines: dict[Cell, Row], traits: Traits
) -> Contest:
    ranker = Ranker(traits.objective)
    left_out = Counter(kind(row) for row in rows if kind(row) not in KINDS)
    by_kind: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for row in ranker.ranked(row for row in rows if kind(row) in KINDS):
        if traits.objective and ranker.score(row).value == math.inf:
            left_out[f"without {traits.objective.column}"] += 1
        else:  # an unchecked row that is lossy does not compete with one that is not
            by_kind[KINDS.index(kind(row)), is_lossy(row)].append(row)
    best_exact = next((rivals[0] for rivals in by_kind.values() if kind(rivals[0]) == "exact"), None)
    choices = [
        _choice(rivals, best_exact, baselines.get(rivals[0]["baseline"]), traits)
        for _, rivals in sorted(by_kind.items())
    ]
    return Contest(ranks, device, choices, left_out)


def _choice(rivals: list[Row], best_exact: Row | None, baseline: Row | None, traits: Traits) -> Choice:
    """Return the choice among rows of one kind, which are sorted with the best first."""
    best, *others = rivals
    ranker = Ranker(traits.objective)
    if baseline is best or not best.get("speedup"):
        baseline = None
    one_rank_score = ranker.score(baseline).value if baseline else math.inf

    remarks = []
    if is_lossy(best) and not quality(best):
        remarks.append("How much quality it loses is unknown.")
    if best_exact and best_exact is not best:
        remarks += _shortfall(best, best_exact, "the best exact point", ranker)
    if baseline and one_rank_score < math.inf:
        remarks += _shortfall(best, baseline, "one rank", ranker)
    remarks += warnings.of_winner(best, others, ranker, baseline)

    ties = [row for row in others if not ranker.beats(best, row)]
    gain = None
    if traits.objective and 0 < abs(one_rank_score) < math.inf:
        gain = ranker.score(best).value / one_rank_score
    closer = []
    if kind(best) == "lossy":
        closer = _closer(rivals, best_exact, ranker)
        if best.get("quality_note") and quality(best):
            remarks.append("Its weights are random, so its error says nothing of quality.")
    return Choice(kind(best), best, len(rivals), ties, remarks, traits.rate, traits.objective, gain, closer)


def _closer(rivals: list[Row], best_exact: Row | None, ranker: Ranker) -> list[Row]:
    """Return the lossy rows that are slower than the first of `rivals`, but lose less quality.

    Only rows that are on the Pareto front of speed and quality, and beat the best exact row, are returned.
    """
    bound = ranker.score(best_exact).value if best_exact else math.inf
    candidates = [row for row in rivals if ranker.score(row).value < bound and not row.get("quality_note")]
    has_pictures = any(row.get("worst_psnr_db") is not None for row in candidates)

    def costs(row: Row) -> tuple[float, float]:
        loss = -number(row, "worst_psnr_db") if has_pictures else number(row, "reference_error")
        return ranker.score(row).value, loss

    return [row for row in pareto_front(candidates, costs) if row is not rivals[0]]


def _shortfall(row: Row, rival: Row, name: str, ranker: Ranker) -> list[str]:
    """Return a sentence that says how a row fails to beat a rival, or none if it does beat it."""
    if ranker.beats(row, rival):
        return []
    if not ranker.beats(rival, row):
        return [f"It ties with {name}."]
    verb = "would be" if is_forecast(row) else "is"
    return [f"It {verb} {'worse' if ranker.objective else 'slower'} than {name}."]


def describe(choice: Choice, settings: Sequence[str]) -> str:
    """Return sentences that name a winner and give its time, its memory and its loss of quality."""
    row = choice.row
    takes, peaks = ("would take", "peak") if is_forecast(row) else ("takes", "peaks")
    details = [show_range(row)] if is_forecast(row) else []
    if not choice.objective:  # these measure the latency, which did not decide under an objective
        if row.get("speedup") and row["baseline"] != row["point"]:
            details.append(f"a speedup of {units.ratio(row['speedup'])}")
        details += [against_reference(row), choice.speed]
    figures = f"{takes} {units.seconds(row['latency_s'])}"
    if any(details):
        figures += f" ({', '.join(filter(None, details))})"
    if memory := units.size(row.get("peak_memory_bytes")):
        figures += f" and {peaks} at {memory}"

    name = row_name(row, settings)
    if choice.objective:
        place = f" is the best of {choice.candidates}, with" if choice.candidates > 1 else " has"
        text = f"{name}{place} {choice.score}. It {figures}."
    elif choice.candidates > 1:
        text = f"{name} is the fastest of {choice.candidates}. It {figures}."
    else:
        text = f"{name} {figures}."
    return f"{text} {_describe_loss(row)}".rstrip()


def _describe_loss(row: Row) -> str:
    """Return a sentence about a lossy row's distance from its reference, if that is known."""
    if not quality(row):
        return ""
    figures = []
    if error := units.error(row.get("reference_error")):
        figures.append(f"an error of {error}")
    if number(row, "worst_psnr_db") == math.inf:
        figures.append("identical pictures")
    elif psnr := units.decibels(row.get("reference_psnr_db")):
        worst = f" ({units.decibels(row['worst_psnr_db'])} at worst)" if number(row, "pictures") > 1 else ""
        figures.append(f"a PSNR of {psnr}{worst}")
    return f"Against the reference, it has {' and '.join(figures)}."


def describe_ties(choice: Choice, settings: Sequence[str], limit: int | None = None) -> str:
    """Return a sentence that names the rows which tie with a winner, or an empty string."""
    names = [row_name(row, settings) + (f" ({quality(row)})" if quality(row) else "") for row in choice.ties]
    return f"It ties with {units.listed(names, limit)}." if names else ""


def describe_closer(choice: Choice, settings: Sequence[str], limit: int | None = None) -> str:
    """Return a sentence that names the slower rows which lose less quality, or an empty string."""
    names = []
    for row in choice.closer:
        loss = units.decibels(row.get("worst_psnr_db")) or f"error {units.error(row['reference_error'])}"
        names.append(f"{row_name(row, settings)} ({units.seconds(latency(row))}, {loss})")
    if not names:
        return ""
    verb = "is" if len(names) == 1 else "are"
    return f"{units.listed(names, limit)} {verb} slower, but closer to the reference."


def show_range(row: Row) -> str:
    """Return the interval of a row's latency as text, or an empty string if it has no width."""
    low, high = interval(row)
    return units.interval(low, high) if low < high else ""


def against_reference(row: Row) -> str:
    """Return a phrase with the row's speedup over its reference, unless the reference is its baseline."""
    ratio = units.ratio(row.get("reference_speedup"))
    return f"{ratio} the reference's speed" if ratio and row.get("reference") != row["baseline"] else ""


def quality(row: Row) -> str:
    """Return a phrase with a lossy row's error and PSNR against its reference, as far as they are known."""
    if not is_lossy(row):
        return ""
    error = units.error(row.get("reference_error"))
    return ", ".join(filter(None, [error and f"error {error}", picture_quality(row)]))


def picture_quality(row: Row) -> str:
    """Return a phrase with a row's mean PSNR, and with its worst PSNR if it has several pictures."""
    mean = units.decibels(row.get("reference_psnr_db"))
    if number(row, "pictures") > 1 and number(row, "worst_psnr_db") < math.inf:
        return f"PSNR {mean}, worst of {row['pictures']} pictures {units.decibels(row['worst_psnr_db'])}"
    return f"PSNR {mean}" if mean else ""
