"""This module puts the result of `compare` into a table and sentences, which all its output formats share."""

import math
from collections import Counter
from collections.abc import Sequence

from results import units
from results.columns import Row
from results.ranking import spread, warnings
from results.ranking.compare import REGRESSIONS, Comparison, Outcome, Pair
from results.ranking.gates import GateResult
from results.ranking.tasks import row_name
from results.report import redaction
from results.store.records import Status
from results.tables.rows import number

FIGURES = ("old", "new", "ratio", "memory")  # the headings of the columns that hold numbers

_MOST_NAMED = 10
_EXPLANATIONS = {
    Outcome.UNSURE: "An unsure point changed by more than the threshold, but noise could explain the change.",
    Outcome.OTHER_SOURCE: "Points marked 'other source' differ in latency_source, so they are not compared.",
}


class Summary:
    """A summary describes a comparison. A `shareable` one hides the config values that a report hides."""

    def __init__(
        self,
        comparison: Comparison,
        threshold: float,
        gates: Sequence[GateResult],
        problems: Sequence[str],
        shareable: bool,
    ) -> None:
        self.comparison = comparison
        self.threshold = threshold
        self.gates = gates
        self.problems = problems  # about folders that are damaged or unfinished
        self.shareable = shareable
        self.swept = comparison.new.swept
        self.outcomes = [(pair, pair.outcome(threshold)) for pair in comparison.pairs]
        self.regressions = sum(outcome in REGRESSIONS for _, outcome in self.outcomes)
        self.passed = not self.regressions and not any(gate.failures for gate in gates)
        self._rows = (redaction.redacted(comparison.b) if shareable else comparison.b).rows

    def shown_row(self, pair: Pair) -> Row:
        """Return the pair's new row, with the labels and the reason as they may be shown."""
        return self._rows[str(pair.b["point"])]

    def name(self, pair: Pair) -> str:
        return row_name(self.shown_row(pair), self.swept)

    def verdict(self) -> str:
        """Return a sentence or two that say whether the new sweep passed."""
        counts = Counter(outcome for _, outcome in self.outcomes)
        tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome])
        subject = units.counted(self.regressions, "point") if self.regressions else "No point"
        verdict = f"{subject} regressed at a threshold of {100 * self.threshold:g}%: {tally}."
        failed_gates = sum(bool(gate.failures) for gate in self.gates)
        if failed_gates:
            verdict += f" {units.counted(failed_gates, 'gate')} failed."
        return verdict

    def folders(self) -> list[str]:
        first, *later = (sweep.folder.path for sweep in self.comparison.old)
        old = [f"Old: {first}"]
        if later:
            old = [f"Old: the median of {1 + len(later)} sweeps", f"  from {first}", f"  to   {later[-1]}"]
        return [*old, f"New: {self.comparison.new.folder.path}"]

    def table(self) -> list[dict[str, str]]:
        return [self._cells(pair, outcome) for pair, outcome in self.outcomes]

    def _cells(self, pair: Pair, outcome: Outcome) -> dict[str, str]:
        row = self.shown_row(pair)
        bounds = pair.ratio_interval
        return {
            "point": str(row["point"]),
            "old point": "" if pair.a["point"] == row["point"] else str(pair.a["point"]),
            **{key: units.label(row.get(key)) for key in self.swept},
            "old": _latency_or_status(pair.a),
            "new": _latency_or_status(pair.b),
            "ratio": units.ratio(pair.ratio),
            "interval": f"{bounds[0]:.2f}–{units.ratio(bounds[1])}" if bounds else "",
            "memory": units.ratio(memory_ratio(pair)),
            "outcome": outcome,
        }

    def explain(self, pair: Pair, outcome: Outcome) -> str:
        """Return a sentence that says what happened to a point."""
        row = self.shown_row(pair)
        if outcome == Outcome.BROKEN:
            reason = f": {row['reason']}" if row["reason"] else "."
            return f"{row['point']} was ok, and its status is now {row['status']}{reason}"
        if pair.ratio is None:
            return f"{row['point']} has no pair of latencies to compare."
        old, new = units.seconds(pair.a["latency_s"]), units.seconds(pair.b["latency_s"])
        if len(pair.latencies) > 1:
            old = f"a median of {old} in {len(pair.latencies)} sweeps"
        return f"{row['point']} takes {new}, against {old} before ({pair.ratio - 1:+.1%})."

    def paragraphs(self) -> list[list[str]]:
        """Return all that follows the table, as paragraphs of lines."""
        regressions = [self.explain(*judged) for judged in self.outcomes if judged[1] in REGRESSIONS]
        found = [self.notes(), self.difference_lines(), regressions, *map(_gate_lines, self.gates)]
        return [lines for lines in found if lines]

    def notes(self) -> list[str]:
        """Return sentences about anything that limits the comparison."""
        notes = [*self.problems, *self.unmatched()]
        outcomes = {outcome for _, outcome in self.outcomes}
        notes += [text for outcome, text in _EXPLANATIONS.items() if outcome in outcomes]
        if any(pair.noise_unknown and outcome == Outcome.UNSURE for pair, outcome in self.outcomes):
            notes.append(
                "A single timing says nothing about noise. Raise repeats, compare with at least "
                f"{spread.FEWEST_SWEEPS} old sweeps, or add --gate latency_s:+50%."
            )
        pairs = self.comparison.pairs
        old_warnings = warnings.of_table([pair.a for pair in pairs], _MOST_NAMED)
        new_warnings = warnings.of_table([pair.b for pair in pairs], _MOST_NAMED)
        for line in dict.fromkeys(old_warnings + new_warnings):
            if line in old_warnings and line in new_warnings:
                notes.append(f"Old and new: {line}")
            else:
                notes.append(f"{'Old' if line in old_warnings else 'New'}: {line}")
        return notes

    def unmatched(self) -> list[str]:
        sides = {"old": self.comparison.only_old, "new": self.comparison.only_new}
        return [f"Only the {side} sweep has {', '.join(points)}." for side, points in sides.items() if points]

    def differences(self) -> dict[str, tuple[str, str]]:
        """Return the old and new values of all that has changed since the latest old sweep."""
        config = self.comparison.config_differences()
        if self.shareable:
            plans = self.comparison.a.folder.plan, self.comparison.b.folder.plan
            for key in config:
                if not all(redaction.may_show(plan, key) for plan in plans):
                    config[key] = redaction.HIDDEN, redaction.HIDDEN
        return self.comparison.environment_differences() | config

    def difference_lines(self) -> list[str]:
        old = self.comparison.latest.folder.path.name if len(self.comparison.old) > 1 else "the old sweep"
        changes = self.differences().items()
        lines = [f"  {name}: {before or 'none'} → {after or 'none'}" for name, (before, after) in changes]
        if not lines:
            return [f"The environment and the config are the same as in {old}."]
        return [f"These have changed since {old}:", *lines]


def memory_ratio(pair: Pair) -> float | None:
    """Return the new peak memory divided by the old one, if both are known."""
    ratio = number(pair.b, "peak_memory_bytes") / (pair.median("peak_memory_bytes") or math.nan)
    return None if math.isnan(ratio) else ratio


def _latency_or_status(row: Row) -> str:
    return units.seconds(row["latency_s"]) if row["status"] == Status.OK else str(row["status"])


def _gate_lines(result: GateResult) -> list[str]:
    judged = units.counted(len(result.passed) + len(result.failures), "point")
    if result.failures:
        lines = [f"The gate {result.gate} failed for {len(result.failures)} of {judged}:"]
    else:
        lines = [f"The gate {result.gate} passed for {judged}."]
    lines += [f"  {point}: {reason}" for point, reason in result.failures.items()]
    if result.unjudged:
        lines.append(f"It has no old result to judge {units.listed(result.unjudged, _MOST_NAMED)} by.")
    return lines
