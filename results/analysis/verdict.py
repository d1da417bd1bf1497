"""Which layout to use, for each work and number of ranks, and how far to trust that."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from results import units
from results.analysis.front import front
from results.analysis.work import WorkGroup, row_name
from results.store.records import FP8_EMULATED, Cell, Status
from results.store.traits import Objective, Rate, Traits
from results.tables.rows import RANDOM_WEIGHTS, TOO_LARGE, Row, number, ranks, why_untimed
from results.tables.stats import LAG, NOISE

# A row competes only with others of its kind. Any other kind of row cannot win.
KINDS = ("exact", "approximate", "unchecked")
MIXED_CODE = "of mixed code"
BOUND = "no_sync bound"  # it exchanges nothing, to show what a layout would gain if sending were free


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


def kind(row: Row) -> str:
    """One of `KINDS`, `why_untimed`, `forecast`, `MIXED_CODE`, `BOUND`, or the status if that is not ok."""
    if row["status"] != Status.OK:
        return str(row["status"])
    if row.get("latency_s") is None:
        return "forecast"
    if row.get("mixed_code") is True:
        return MIXED_CODE
    if untimed := why_untimed(row):
        return untimed
    if is_bound(row):
        return BOUND
    if not row.get("checked"):
        return "unchecked"
    return "approximate" if is_lossy(row) else "exact"


def is_lossy(row: Row) -> bool:
    return not row["exact"] or bool(row.get("lossy_methods"))


def is_bound(row: Row) -> bool:
    return row.get("parallel.sync_mode") == "no_sync" and not row["exact"]


def latency(row: Row) -> float:
    return number(row, "latency_s")


def cost(row: Row, objective: Objective | None) -> float:
    """What rows are ranked by: the lowest wins. Infinite for a row that lacks the objective."""
    if objective is None:
        return latency(row)
    value = number(row, objective.column)
    return math.inf if math.isnan(value) else -value if objective.maximise else value


def cost_interval(row: Row, objective: Objective | None) -> tuple[float, float]:
    if objective is None:
        return number(row, "latency_low_s"), number(row, "latency_high_s")
    low, high = (number(row, column) for column in Objective.INTERVAL)
    if math.isnan(low):  # it was measured under another objective
        low = high = number(row, objective.column)
    return (-high, -low) if objective.maximise else (low, high)


def contests(group: WorkGroup) -> list[Contest]:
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
    objective = traits.objective
    left_out = Counter(kind(row) for row in rows if kind(row) not in KINDS)
    rows = [row for row in rows if kind(row) in KINDS]
    ranked = [row for row in rows if cost(row, objective) != math.inf]
    if objective and len(ranked) < len(rows):
        left_out[f"without {objective.column}"] = len(rows) - len(ranked)
    fields: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for row in sorted(ranked, key=partial(cost, objective=objective)):
        fields[KINDS.index(kind(row)), is_lossy(row)].append(row)
    exact = next((rivals[0] for rivals in fields.values() if kind(rivals[0]) == "exact"), None)
    choices = [
        _choice(rivals, exact, baselines.get(rivals[0]["baseline"]), traits)
        for _, rivals in sorted(fields.items())
    ]
    return Contest(ranks, device, choices, left_out)


def _choice(rivals: list[Row], exact: Row | None, baseline: Row | None, traits: Traits) -> Choice:
    best, *others = rivals
    name, objective = kind(best), traits.objective
    comparable = baseline is not best and best.get("speedup")
    alone = cost(baseline, objective) if baseline and comparable else math.inf
    low, high = cost_interval(best, objective)
    remarks = {
        "approximate, with an unknown error": name == "unchecked" and is_lossy(best) and not quality(best),
        _doubt(best, exact, "exact", objective): exact is not best,
        _doubt(best, baseline, "one rank", objective): alone < math.inf,
        "noisy": high - low > NOISE * abs(cost(best, objective)) if objective else best.get("noisy"),
        "a stranger's process was on its GPU": is_disturbed(best),
        "a stranger's process may have slowed a rival": any(map(is_disturbed, others)),
        "a stranger's process may have slowed the baseline": baseline is not best and is_disturbed(baseline),
        "NCCL went over sockets": any(map(_over_sockets, rivals)),
        f"rank {best.get('straggler')} straggles": best.get("straggler") is not None,
        "timed once, so the order is unsure": others and best["repeats"] == 1,
        "random weights": name == "approximate" and best.get("quality_note"),
    }
    ties = [row for row in others if not _beats(best, row, objective)]
    gain = cost(best, objective) / alone if objective and 0 < abs(alone) < math.inf else None
    said = [text for text, holds in remarks.items() if text and holds]
    closer = _closer(rivals, exact, objective) if name == "approximate" else []
    return Choice(name, best, ties, said, traits.rate, objective, gain, closer)


def _closer(rivals: list[Row], exact: Row | None, objective: Objective | None) -> list[Row]:
    """The rest of the front of speed against quality, as far as it is faster than the best exact row."""
    bound = cost(exact, objective) if exact else math.inf
    sound = [row for row in rivals if cost(row, objective) < bound and not row.get("quality_note")]
    pictured = any(row.get("worst_psnr_db") is not None for row in sound)

    def loss(row: Row) -> float:
        return -number(row, "worst_psnr_db") if pictured else number(row, "reference_error")

    return [
        row for row in front(sound, lambda row: (cost(row, objective), loss(row))) if row is not rivals[0]
    ]


def _doubt(row: Row, rival: Row | None, name: str, objective: Objective | None) -> str:
    if rival is None or _beats(row, rival, objective):
        return ""
    worse = "worse" if objective else "slower"
    return f"{worse} than {name}" if _beats(rival, row, objective) else f"a tie with {name}"


def _beats(row: Row, other: Row, objective: Objective | None) -> bool:
    return cost_interval(row, objective)[1] < cost_interval(other, objective)[0]


def is_disturbed(row: Row | None) -> bool:
    return row is not None and row.get("strangers") is True


def disturbances(rows: Iterable[Row], figures: str, limit: int | None) -> list[str]:
    """A line, if some rows' GPU was in other use. `figures` is what it calls their times."""
    points = dict.fromkeys(str(row["point"]) for row in rows if is_disturbed(row))
    warning = f"a stranger's process was on the GPU, so these {figures} may be too long"
    return [f"{warning}: {units.listed(list(points), limit)}"] if points else []


def _over_sockets(row: Row) -> bool:
    return "NET/Socket" in str(row.get("transport"))


def describe(choice: Choice, settings: Sequence[str]) -> str:
    row = choice.row
    speedup = units.ratio(row.get("speedup")) if row["baseline"] != row["point"] else ""
    memory = units.size(row["peak_memory_bytes"])
    speedups = [speedup and f"speedup {speedup}", against_reference(row)]
    figures = [units.seconds(row["latency_s"]), *speedups, choice.speed, memory]
    if choice.objective:  # the speedup is of the latency, which did not decide
        figures = [choice.score, units.seconds(row["latency_s"]), memory]
    return f"{row_name(row, settings)}: {', '.join(filter(None, [*figures, quality(row)]))}"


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


def cautions(rows: Sequence[Row], limit: int | None = None) -> list[str]:
    """What a reader of these rows' figures should know. `limit` is the most points that a line names."""
    sound = [row for row in rows if kind(row) in KINDS]
    notes = _without_baseline(rows, limit)
    if any(row.get("shared") for row in rows):
        notes.append("shared: ranks outnumbered the devices, so the row checks the output but has no speedup")
    if any(row.get(FP8_EMULATED) is True for row in rows):
        notes.append("emulated: the device has no FP8, so the row shows its quality but has no speedup")
    if noisy := [str(row["point"]) for row in sound if row.get("noisy")]:
        notes.append(
            f"noisy (an interval wider than {NOISE:.0%} of the latency): {units.listed(noisy, limit)}"
        )
    notes += disturbances(sound, "times", limit)
    if packed := [str(row["point"]) for row in sound if row.get("neighbours") is True]:
        notes.append(
            "ran beside other jobs, which share the host's memory, buses and cooling: "
            + units.listed(packed, limit)
        )
    if slow := [str(row["point"]) for row in sound if _over_sockets(row)]:
        notes.append(
            "NCCL went over sockets, not InfiniBand or NVLink, so a faster link would change these times "
            f"and their order (the ranks' logs say why): {units.listed(slow, limit)}"
        )
    lagging = [row for row in sound if row.get("straggler") is not None]
    if names := [f"rank {row['straggler']} of {row['point']}" for row in lagging]:
        notes.append(
            f"straggling (over {LAG:.0%} behind the others in every repeat): {units.listed(names, limit)}"
        )
    if any(row.get("quality_note") for row in rows):
        notes.append(f"{RANDOM_WEIGHTS} (PSNR, and the error of approximate layouts)")
    return notes


def _without_baseline(rows: Sequence[Row], limit: int | None) -> list[str]:
    """Which works were too large for one rank, and what their rows were checked against instead."""
    ran: dict[Cell, list[Row]] = defaultdict(list)
    for row in sorted((row for row in rows if row["status"] == Status.OK), key=ranks):
        ran[row["baseline"]].append(row)
    notes = []
    for row in rows:
        if row["status"] in TOO_LARGE and (others := ran.get(row["point"])):
            checks = any(other.get("checked") for other in others)
            smallest = next((other["point"] for other in others if other["exact"]), None)
            notes.append(
                f"the baseline {row['point']} is {row['status']}, so its rows have no speedup, and "
                + (f"are checked against {smallest}" if checks else "none is checked: that takes two layouts")
            )
    more = len(notes) - len(notes[:limit])
    return notes[:limit] + [f"and likewise for {units.counted(more, 'more baseline')}"] * bool(more)
